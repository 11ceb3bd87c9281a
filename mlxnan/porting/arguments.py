"""Turns one set of arguments into those of each model: arrays, keywords and the channel axis."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.porting.calls import Arguments, Model, Trace, leaves, replaced
from mlxnan.porting.mlx_model import array_to_numpy, copied
from mlxnan.porting.torch_model import tensor_to_numpy, torch_class
from mlxnan.porting.values import Layout, as_is, channels_last


def _array_classes() -> tuple[Any, ...]:
    return mx.array, np.ndarray, torch_class("Tensor")


def _to_numpy(leaf: Any) -> np.ndarray:
    if isinstance(leaf, mx.array):
        return array_to_numpy(leaf)
    return leaf if isinstance(leaf, np.ndarray) else tensor_to_numpy(leaf)


def _channels_first(data: np.ndarray) -> np.ndarray:
    return np.moveaxis(data, -1, 1)


def bound(model: Model, arguments: Arguments) -> tuple[Arguments, list[str]]:
    """Return the arguments under the model's own keywords, and the keywords that it cannot take.

    Keywords that it does not know fill its required parameters, in order.
    """
    args, kwargs = arguments
    parameters = list(inspect.signature(model.signature_of()).parameters.values())
    plain = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    unknown = [name for name in kwargs if name not in {each.name for each in plain}]
    required = [x.name for x in plain[len(args) :] if x.default is x.empty and x.name not in kwargs]
    renamed = dict(zip(unknown, required, strict=False))
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    dropped = [] if takes_any else unknown[len(renamed) :]
    kept = {renamed.get(name, name): x for name, x in kwargs.items() if name not in dropped}
    return (args, kept), dropped


def variants(model: Model, arguments: Arguments) -> Iterator[Arguments]:
    """Yield the arguments for a model: as they are, and then with the channels at either end."""
    images = [x for _, x in leaves(arguments, _array_classes()) if _is_image(_to_numpy(x))]
    layouts: list[Layout] = [as_is, channels_last] if images else [as_is]
    if any(len(image.shape) > 3 for image in images):
        layouts.append(_channels_first)
    for layout in layouts:

        def convert(leaf: Any, layout: Layout = layout) -> Any:
            data = _to_numpy(leaf)
            return model.converted(leaf, layout(data) if _is_image(data) else data)

        yield replaced(copied(_detached(arguments)), _array_classes(), convert)


def _detached(tree: Any) -> Any:
    """PyTorch refuses to copy a tensor that has a gradient function."""
    if type(tree) in (tuple, list):
        return type(tree)(map(_detached, tree))
    if type(tree) is dict:
        return {key: _detached(item) for key, item in tree.items()}
    return tree.detach() if isinstance(tree, torch_class("Tensor")) else tree


def _is_image(data: np.ndarray) -> bool:
    return data.ndim > 2 and data.dtype.kind == "f"


def shapes(arguments: Arguments) -> list[tuple[int, ...]]:
    """Return the shape of each array."""
    return [tuple(leaf.shape) for _, leaf in leaves(arguments, _array_classes())]


def mark_padding(trace: Trace) -> None:
    """Mark the tokens that an `attention_mask` leaves out, for which any value is right."""
    masks = [x.data for x in trace.root.inputs if x.name == "attention_mask" and x.data.ndim == 2]
    if not masks or masks[0].all() or not masks[0].any() or masks[0].min() < 0:
        return
    padding = masks[0] == 0
    for call in trace.calls:
        for values in call.inputs, call.outputs:
            for i, value in enumerate(values):
                if value.data.ndim == 3 and value.data.shape[:2] == padding.shape:
                    wide = np.broadcast_to(padding[..., None], value.data.shape)
                    values[i] = replace(value, padding=wide)

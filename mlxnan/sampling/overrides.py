"""Stands in for one run of a draw, and gives the values that a trial asks for."""

import functools
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.checks.dtypes import to_numpy
from mlxnan.graph import functions, trees
from mlxnan.graph.walk import Visit
from mlxnan.sampling import draws
from mlxnan.sampling.quantiles import FIRST, LAST, WORDS, Extreme, quantile_keys

# In place of a quantile index: the element as the trial's key gives it, and as the program drew it.
DRAWN, ORIGINAL = -1, -2

_CATEGORICAL = "random.categorical"
_PARAMETERS = {
    "random.uniform": ("low", "high", "shape", "dtype"),
    "random.normal": ("shape", "dtype", "loc", "scale"),
    "random.laplace": ("shape", "dtype", "loc", "scale"),
    "random.gumbel": ("shape", "dtype"),
    "random.truncated_normal": ("lower", "upper", "shape", "dtype"),
    "random.randint": ("low", "high", "shape", "dtype"),
    "random.bernoulli": ("p", "shape"),
    _CATEGORICAL: ("logits", "axis", "shape", "num_samples"),
}
_PLAIN_BOUNDS = {"low": 0, "high": 100, "lower": -1, "upper": 1}
# Which element, of a draw of how many, is made from a key's word. Older MLX takes 16 bits for
# a 16-bit float, and then the word's upper half goes to the second element.
_LAYOUTS = ((2, 0), (4, 1))
# float32 Gumbel noise spans about 20, so a class that is less likely than this is never picked.
_LEAST_LIKELY = math.exp(-20)

Parameters = dict[str, Any]


class DrawOverride:
    """Replaces the function of one draw, and gives each element the quantile in `indices`.

    A first replay fills in `shape` and `key`. Under `vmap` both lead with the batch.
    """

    def __init__(self, visit: Visit) -> None:
        self.visit, self.op, self.dtype = visit, visit.node.op, visit.node.outputs[0].dtype
        self.shape: tuple[int, ...] = ()
        self.key: mx.array | None = None
        self.original: mx.array  # what the program drew
        self.values: mx.array | None = None  # by quantile index, if alike for all elements
        self.seed: int | None = None
        self.indices: np.ndarray | None = None
        self.order = ""
        self._key_at = draws.key_position(visit.node)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return bool(mx.issubdtype(self.dtype, mx.floating))

    def __call__(self, *args: Any, **kwargs: Any) -> mx.array:
        template, arrays = trees.split((args, kwargs))
        key = arrays[self._key_at]
        drawn = original = functions.resolve(self.op)(*args, **kwargs)
        if self.seed is not None:
            arrays[self._key_at] = key ^ draws.salt(self.seed)
            args, kwargs = trees.fill(template, arrays)
            drawn = functions.resolve(self.op)(*args, **kwargs)
        if self.key is not None and self.indices is None:
            return drawn
        parameters = self._parameters(args, kwargs)
        if self.key is None and self.can_force and not trees.arrays(parameters):
            self.values = _at_every_index(self.op, tuple(parameters.items()))
        indices = _batched(mx.stop_gradient(key), functools.partial(self._batch, drawn.shape))
        if self.indices is None:
            # `vmap` maps only what its outputs depend on, so neither of these may be dropped.
            kept = _batched(mx.stop_gradient(original), self._keep)
            return mx.where(indices == DRAWN, original, kept)
        if self.indices.max() >= 0:
            forced = self._forced(parameters, mx.maximum(indices, 0)).astype(drawn.dtype)
            drawn = mx.where(indices >= 0, forced, drawn)
        return mx.where(indices == ORIGINAL, original, drawn)

    def _keep(self, original: mx.array) -> mx.array:
        self.original = original
        return original

    def _batch(self, shape: tuple[int, ...], key: mx.array) -> mx.array:
        shape = (*key.shape[:-1], *shape)
        if self.indices is None:
            self.key, self.shape = key, shape
        elif shape == self.shape:
            return mx.array(self.indices.reshape(shape))
        return mx.full(shape, DRAWN, mx.int32)

    def _parameters(self, args: tuple[Any, ...], kwargs: Parameters) -> Parameters:
        given = dict(zip(_PARAMETERS.get(self.op, ()), args, strict=False)) | kwargs
        return {
            name: mx.array(value) if isinstance(value, (np.ndarray, np.generic)) else value
            for name, value in given.items()
            if name not in ("key", "stream", "shape") and value is not None
        }

    def _forced(self, parameters: Parameters, indices: mx.array) -> mx.array:
        if self.op == _CATEGORICAL:
            return _classes(parameters, indices, self.order)
        arrays = {name: x for name, x in parameters.items() if isinstance(x, mx.array)}
        if not arrays:
            return _at_every_index(self.op, tuple(parameters.items()))[indices]

        def one(key: mx.array, own: Parameters) -> mx.array:
            return _element(self.op, parameters | own, key)

        flat = {name: mx.broadcast_to(x, indices.shape).flatten() for name, x in arrays.items()}
        keys = mx.array(quantile_keys().keys)[indices.flatten()]
        return mx.vmap(one)(keys, flat).reshape(indices.shape)

    @property
    def can_force(self) -> bool:
        """Whether the draw's elements can be set to a quantile."""
        if self.op not in _PARAMETERS or self.dtype == mx.complex64:
            return False
        return self.op == _CATEGORICAL or _layout(self.op, self.dtype) is not None

    def extremes(self) -> list[Extreme]:
        """Return both ends, and zero if the draw changes sign, since programs divide by noise."""
        if self.op == _CATEGORICAL:
            return [Extreme(0, order) for order in ("rarest", "first", "last")]
        if not self.can_force:
            return []
        if self.values is None or not self.values[0] * mx.sign(self.values[-1]) < 0:
            return [FIRST, LAST]
        sizes = abs(to_numpy(self.values))
        return [FIRST, LAST, Extreme(float(np.median(quantile_keys().words[sizes == sizes.min()])))]


def _batched(array: mx.array, make: Callable[[mx.array], mx.array]) -> mx.array:
    """Return `make(array)`, and call it again with the whole batch of each enclosing `vmap`."""
    made = make(array)
    function = mx.custom_function(lambda _: made)
    function.vmap(lambda batch, axis: (_batched(mx.moveaxis(batch, axis, 0), make), 0))
    return function(array)


def _element(
    op: str, parameters: Parameters, key: mx.array, layout: tuple[int, int] | None = None
) -> mx.array:
    layout = layout or _layout(op, parameters.get("dtype", mx.float32))
    assert layout is not None
    return functions.resolve(op)(**parameters, shape=layout[:1], key=key)[layout[1]]


@functools.cache
def _layout(op: str, dtype: mx.Dtype) -> tuple[int, int] | None:
    """Return the layout in which MLX's values follow the order of the keys."""
    names = _PARAMETERS[op]
    plain: Parameters = {name: _PLAIN_BOUNDS[name] for name in names if name in _PLAIN_BOUNDS}
    if "dtype" in names and dtype in (mx.float16, mx.bfloat16):
        plain["dtype"] = dtype
    some = mx.array(quantile_keys().keys[500::1000])
    for layout in _LAYOUTS:
        values = mx.vmap(functools.partial(_element, op, plain, layout=layout))(some)
        steps = np.diff(np.array(values.astype(mx.float32)))
        if (steps >= 0).all() or (steps <= 0).all():
            return layout
    return None


@functools.lru_cache(maxsize=8)
def _at_every_index(op: str, parameters: tuple[tuple[str, Any], ...]) -> mx.array:
    keys = mx.array(quantile_keys().keys)
    values = mx.vmap(functools.partial(_element, op, dict(parameters)))(keys)
    mx.eval(values)
    return values


def _classes(parameters: Parameters, indices: mx.array, order: str) -> mx.array:
    """Return the class at each quantile, with the classes in that order. It is a possible one."""
    logits = mx.moveaxis(mx.stop_gradient(parameters["logits"]), parameters.get("axis", -1), -1)
    if "num_samples" in parameters:
        logits = logits[..., None, :]
    logits = logits.astype(mx.float32)
    weights = mx.exp(logits - logits.max(axis=-1, keepdims=True))
    weights = mx.where(weights >= _LEAST_LIKELY, weights, 0)
    ranks = mx.broadcast_to(mx.arange(logits.shape[-1]), logits.shape)
    classes = mx.argsort({"rarest": weights, "last": -ranks}.get(order, ranks), axis=-1)
    below = mx.cumsum(mx.take_along_axis(weights, classes, axis=-1), axis=-1)
    quantiles = mx.array(np.minimum(quantile_keys().words / WORDS, 1 - 1e-6), mx.float32)[indices]
    passed = below <= quantiles[..., None] * below[..., -1:]
    position = mx.minimum(passed.sum(axis=-1, keepdims=True), logits.shape[-1] - 1)
    return mx.take_along_axis(mx.broadcast_to(classes, passed.shape), position, axis=-1)[..., 0]

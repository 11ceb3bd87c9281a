"""Runs an MLX model, or one module of it, with a hook around each module's call."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan import compat
from mlxnan.checks.dtypes import dtype_name, stream_for, widened
from mlxnan.containment import suppressed
from mlxnan.graph import trees
from mlxnan.graph.modules import module_type
from mlxnan.porting.calls import Arguments, Call, Trace, Weight, leaves
from mlxnan.porting.values import Value, error
from mlxnan.record import sites, transform_probe
from mlxnan.record.reachable_state import ReachableState

Edit = Callable[[], None]  # changes the model, for one run


class Hook:
    """Sees each call, and may replace what goes in or comes out. This one changes nothing."""

    def before(self, call: Call, arguments: Arguments) -> Arguments:
        return arguments

    def after(self, call: Call, output: Any) -> Any:
        return output


def array_to_numpy(array: mx.array) -> np.ndarray:
    """Copy an array, with a float that is narrower than float32 as float32."""
    wide = widened(array)
    mx.eval(wide)  # an error inside numpy's buffer protocol would end the process
    return np.array(wide)


def array_like(data: np.ndarray, like: mx.array) -> mx.array:
    """Return an array with the dtype of another, or with float32 if float16 cannot hold it."""
    if like.dtype == mx.float64:
        return mx.array(np.array(data, np.float64, order="C"), mx.float64)
    array = mx.array(np.array(data, order="C"))
    limit = mx.finfo(mx.float16).max
    if like.dtype == mx.float16 and np.abs(data[np.isfinite(data)]).max(initial=0) > limit:
        return array
    return array.astype(like.dtype, stream=stream_for(array))


def values_of(tree: Any) -> list[Value]:
    """Evaluate and copy the arrays of a tree."""
    return [
        Value(name, array_to_numpy(x), dtype_name(x.dtype)) for name, x in leaves(tree, mx.array)
    ]


def copied(tree: Any) -> Any:
    """Copy arguments, so that a call which writes to them, as to a cache, can be made again."""
    if isinstance(tree, mx.array):
        return trees.snapshot(tree)
    if type(tree) in (tuple, list):
        return type(tree)(map(copied, tree))
    if type(tree) is dict:
        return {key: copied(item) for key, item in tree.items()}
    if not callable(tree):
        with suppressed(Exception):
            return copy.deepcopy(tree)
    return tree


def quantization(module: Any) -> dict[str, Any] | None:
    """Return the arguments of `mx.quantize` that made a module's weight, if it is quantized."""
    if (
        not {"weight", "scales"} <= module.keys()
        or not {"bits", "group_size"} <= vars(module).keys()
    ):
        return None
    return {
        name: vars(module)[name] for name in ("group_size", "bits", "mode") if name in vars(module)
    }


class MlxModel:
    """An `nn.Module`, as a `Model`. Every run starts from the same state and random key."""

    def __init__(self, module: Any) -> None:
        self.root = module
        self._paths: dict[int, str] = {}
        self.modules: dict[str, Any] = {}
        self._find(module, "")
        self.evaluates = False
        self._state = ReachableState(module)
        self._key = trees.snapshot(compat.random_key())
        self._subclasses: dict[type, type] = {}
        self._run: tuple[Trace, Hook] | None = None

    def _find(self, tree: Any, path: str) -> None:
        """Name the modules in the order of their definition, which `named_modules` reverses."""
        if isinstance(tree, module_type() or ()):
            if id(tree) in self._paths:
                return
            self._paths[id(tree)], self.modules[path] = path, tree
        if isinstance(tree, dict | list | tuple):
            for key, item in dict.items(tree) if isinstance(tree, dict) else enumerate(tree):
                self._find(item, f"{path}.{key}" if path else str(key))

    def signature_of(self) -> Callable[..., Any]:
        return self.root.__call__  # type: ignore[no-any-return]

    def converted(self, leaf: Any, data: np.ndarray) -> mx.array:
        if isinstance(leaf, mx.array):
            return array_like(data, leaf)
        floats = (x for x in trees.arrays(self.root) if mx.issubdtype(x.dtype, mx.floating))
        like = max(floats, key=lambda array: array.size, default=None)
        if like is None or data.dtype.kind != "f":
            return mx.array(np.array(data, order="C"))
        return array_like(data, like)

    def trace(self, arguments: Arguments, raises: bool = False) -> Trace:
        return self.run(arguments, Hook(), raises=raises)

    def run(
        self,
        arguments: Arguments,
        hook: Hook,
        again: Call | None = None,
        edit: Edit | None = None,
        raises: bool = False,
    ) -> Trace:
        """Run the model, or only the module of an earlier call."""
        trace = Trace(lambda: tuple(compat.random_key().tolist()), again)
        args, kwargs = copied(arguments)
        with self._hooked(trace, hook), suppressed(*(() if raises else (Exception,))) as outcome:
            if edit is not None:
                edit()
            (again.module if again else self.root)(*args, **kwargs)
        trace.error = outcome.error
        return trace

    @contextmanager
    def _hooked(self, trace: Trace, hook: Hook) -> Iterator[None]:
        classes = [(module, type(module)) for module in self.modules.values() if callable(module)]
        try:
            # `+=` changes an array for all who hold it, so the run gets its own handles.
            trees.assign(self.root, map(trees.snapshot, trees.arrays(self.root)))
            if self.evaluates:
                self.root.eval()
            self._run = trace, hook
            for module, kind in classes:
                object.__setattr__(module, "__class__", self._subclass(kind))
            yield
        finally:
            self._run = None
            for module, kind in classes:
                object.__setattr__(module, "__class__", kind)
            self._state.restore()
            compat.set_random_key(self._key)

    def _subclass(self, kind: type) -> type:
        if kind not in self._subclasses:

            @functools.wraps(kind.__call__)
            def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
                return self._call(kind, module, (args, kwargs))

            same = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
            self._subclasses[kind] = type(kind.__name__, (kind,), same | {"__call__": call})
        return self._subclasses[kind]

    def _call(self, kind: Any, module: Any, arguments: Arguments) -> Any:
        inputs = None
        if self._run is not None and id(module) in self._paths:
            with suppressed(ValueError):  # inside `vmap`, where the caller answers for this call
                inputs = values_of(arguments)
        if self._run is None or inputs is None:
            return kind.__call__(module, *arguments[0], **arguments[1])
        trace, hook = self._run
        call = trace.enter(self._paths[id(module)], module, inputs)
        outputs: list[Value] = []
        try:
            call.stack = sites.here()[0].stack
            args, kwargs = hook.before(call, arguments)
            call.arguments = copied((args, kwargs))
            output = kind.__call__(module, *args, **kwargs)
            outputs = values_of(output)
        finally:
            trace.leave(outputs)
        return hook.after(call, output)

    def weights(self, module: Any) -> dict[str, Weight]:
        arrays = {k: x for k, x in module.items() if isinstance(x, mx.array) and x.size}
        found = {
            name: Weight(x.shape, dtype_name(x.dtype), functools.partial(array_to_numpy, x))
            for name, x in arrays.items()
            if mx.issubdtype(x.dtype, mx.floating)
        }
        if (how := quantization(module)) is None:
            return found
        packed, scales, biases = arrays["weight"], arrays["scales"], arrays.get("biases")

        def read() -> np.ndarray:
            return array_to_numpy(mx.dequantize(packed, scales, biases, **how, stream=mx.cpu))

        shape = (*packed.shape[:-1], packed.shape[-1] * 32 // how["bits"])
        weight = Weight(shape, dtype_name(scales.dtype), read, how["bits"])
        return {"weight": weight} | {
            k: x for k, x in found.items() if k not in ("scales", "biases")
        }

    def coarse_products(self) -> bool:
        data = np.random.default_rng(0).standard_normal((128, 128), np.float32)
        return error(array_to_numpy(mx.array(data) @ mx.array(data)), data @ data) > 1e-5


def set_weight(module: Any, name: str, data: np.ndarray) -> None:
    """Give a module a weight, in the dtype and the quantization that it has."""
    how = quantization(module)
    floats = [x for x in trees.arrays(module) if mx.issubdtype(x.dtype, mx.floating)]
    array = array_like(data, floats[0]) if floats else mx.array(np.array(data, order="C"))
    if how is None or name != "weight":
        setattr(module, name, array)
    else:
        parts = mx.quantize(array, **how, stream=mx.cpu)
        dict.update(module, zip(("weight", "scales", "biases"), parts, strict=False))


@contextmanager
def uncompiled() -> Iterator[None]:
    """Turn `mx.compile` off for a block, since a trace has no values and would keep our hooks."""
    was_on = not transform_probe.compile_is_disabled()
    try:
        if was_on:
            mx.disable_compile()
        yield
    finally:
        if was_on:
            mx.enable_compile()

"""MLX's Python API, and what to do about each name in it.

A name that is not listed here is recorded as an ordinary op, so new ops need no change.
"""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan import compat
from mlxnan.graph.functions import Function
from mlxnan.record import calls, collectives, evaluations, transforms
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.compiled import CompiledStandIn
from mlxnan.record.recorder import Recorder
from mlxnan.record.stand_ins import STAND_INS, Handler, StandIn, method
from mlxnan.record.state import thread

# These neither make nor evaluate an array.
IRRELEVANT = frozenset(
    """
    broadcast_shapes can_cast einsum_path isdtype issubdtype result_type export_to_dot
    clear_cache clear_streams default_device default_stream device_count device_info is_available
    new_stream new_thread_local_stream new_thread_unsafe_stream set_default_device
    set_default_stream stream disable_compile enable_compile
    get_active_memory get_array_buffer_size get_cache_memory get_memory_limit get_peak_memory
    reset_peak_memory set_cache_limit set_memory_limit set_wired_limit
    get_printoptions printoptions set_printoptions
    random.seed distributed.init distributed.is_available
    array.dtype array.itemsize array.nbytes array.ndim array.shape array.size array.__len__
    array.__array_namespace__ array.__dlpack_device__ array.__buffer__ array.__release_buffer__
    """.split()  # noqa: SIM905
)

# These are recorded when the function that they return is called, wherever it was made.
RECORDED_WHEN_CALLED = frozenset({"grad", "value_and_grad", "vmap", "checkpoint"})

# These hold settings. Any other submodule of `mlx.core` is taken to hold ops.
_NOT_OPS = ("config", "cuda", "metal")


def _compile(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    return CompiledStandIn(*args, **kwargs)


def _makes_opaque(recorder: Any, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """A factory of functions whose insides are not MLX's Python API."""
    made = real(*args, **kwargs)
    if isinstance(made, tuple):  # with its metadata
        return (StandIn(name, made[0], calls.opaque), *made[1:])
    return StandIn(name, made, calls.opaque)


class _Factory(StandIn):
    """Wraps what it makes on a thread that is not recorded too, since another may call that."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if thread.paused:
            return self.real(*args, **kwargs)
        return _makes_opaque(thread.recorder, self.op, self.real, args, kwargs)


def _at(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    return _At(recorder.alias(args[0]))


class _At:
    """`array.at`, which keeps its array and index where we cannot read them."""

    def __init__(self, array: mx.array, *index: Any) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: Any) -> "_At":
        return _At(self._array, index)

    def __getattr__(self, name: str) -> Function:
        getattr(mx.ArrayAt, name)  # for the AttributeError
        if not self._index:  # for MLX's own refusal
            return getattr(_REAL_AT.__get__(self._array), name)  # type: ignore[no-any-return]

        def update(array: mx.array, index: Any, value: Any) -> Any:
            return getattr(_REAL_AT.__get__(array)[index], name)(value)

        stand_in = StandIn(f"array.at.{name}", update, calls.op)
        return lambda value: stand_in(self._array, *self._index, value)


_REAL_AT = vars(mx.array)["at"]

_HANDLERS: dict[Handler, str] = {
    evaluations.read: """eval synchronize array.item array.tolist array.__bool__ array.__int__
        array.__float__ array.__complex__ array.__index__ array.__repr__ array.__format__
        array.__bytes__ array.__dlpack__ array.__getstate__ array.__array__""",
    evaluations.read_later: "async_eval",
    evaluations.save: "save save_gguf save_safetensors savez savez_compressed",
    calls.constructor: "array.__init__",
    calls.conversion: "asarray from_dlpack",
    calls.unpickling: "array.__setstate__",
    calls.load: "load",
    calls.iteration: "array.__iter__",
    calls.copy: "array.__deepcopy__",
    calls.opaque: "fast.precompiled_cuda_kernel",
    calls.unrecorded: "export_function exporter FunctionExporter.__call__",
    transforms.immediate: "vjp jvp",
    transforms.custom_call: "custom_function.__call__",
    transforms.custom_rule: "custom_function.vjp custom_function.jvp custom_function.vmap",
    _compile: "compile",
    _makes_opaque: "import_function fast.metal_kernel fast.cuda_kernel",
    _at: "array.at",
}
_BY_NAME = {name: handler for handler, names in _HANDLERS.items() for name in names.split()}
_BY_NAMESPACE: dict[str, Handler] = {"random": calls.draw, "distributed": collectives.collective}


def handler_for(name: str) -> Handler | None:
    """How a name is recorded. None if it is left alone."""
    if name in IRRELEVANT or name in RECORDED_WHEN_CALLED:
        return None
    return _BY_NAME.get(name) or _BY_NAMESPACE.get(name.partition(".")[0], calls.op)


def _namespaces() -> Iterator[tuple[str, ModuleType]]:
    yield "", mx
    for name, value in list(vars(mx).items()):
        is_submodule = isinstance(value, ModuleType) and value.__name__ == f"{mx.__name__}.{name}"
        if is_submodule and name not in _NOT_OPS:
            yield f"{name}.", value


def callables() -> Iterator[tuple[str, Any, str]]:
    """Each function, method and property of the API: its name, its owner and its attribute."""
    for prefix, module in _namespaces():
        for attribute, value in list(vars(module).items()):
            if callable(value) and not isinstance(value, type) and attribute[0] != "_":
                yield prefix + attribute, module, attribute
    for attribute, value in list(vars(mx.array).items()):
        if (callable(value) or isinstance(value, property)) and attribute != "__new__":
            yield f"array.{attribute}", mx.array, attribute
    for name in _BY_NAME:
        kind, _, attribute = name.partition(".")
        if kind in ("custom_function", "FunctionExporter"):
            yield name, getattr(mx, kind), attribute


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """What to patch: each owner and attribute, and the stand-in to put there."""
    for name, owner, attribute in callables():
        real, handler = vars(owner)[attribute], handler_for(name)
        if handler is None:
            continue
        if not isinstance(owner, type):
            make = _Factory if handler is _makes_opaque else StandIn
            stand_in = STAND_INS.setdefault(id(real), make(name, real, handler))
            if attribute == getattr(real, "__name__", None):
                stand_in.op = name
            yield owner, attribute, stand_in
        elif isinstance(real, property):
            yield owner, attribute, property(method(name, real.__get__, handler), doc=real.__doc__)
        else:
            yield owner, attribute, method(name, real, handler)
    if "__array__" not in vars(mx.array):
        yield mx.array, "__array__", method("array.__array__", _to_numpy, evaluations.read)
    kind = compat.transformed_type()
    call: Callable[..., Any] = vars(kind)["__call__"]
    yield kind, "__call__", method("transformed", call, transforms.transformed_call)


def _to_numpy(array: mx.array, dtype: Any = None, copy: bool | None = None) -> Any:
    mx.eval(array)
    return np.array(memoryview(array), dtype=dtype)

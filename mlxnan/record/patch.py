"""Starts a recording, and sends each name of MLX's API to the handler that records it.

A name that is not listed here is recorded as an ordinary op, so new ops need no change.
"""

import atexit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Use
from mlxnan.patch import stand_ins
from mlxnan.patch.install import Interceptor, patched
from mlxnan.patch.stand_ins import StandIn
from mlxnan.record import calls, collectives, evaluations, leftovers, transforms
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.compiled import CompiledStandIn
from mlxnan.record.leftovers import Leftovers
from mlxnan.record.recorder import Recorder, active
from mlxnan.record.state import ThreadState, paused, setting, thread, unrecorded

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

Handler = Callable[[Recorder, str, Function, Args, Kwargs], Any]


_EVALUATING = evaluations.read, evaluations.read_later, evaluations.save
_left: list[Leftovers] = []  # by the last recording, while any are
_shared: list[Recorder] = []  # the last also records the threads that have none of their own


def _following(arguments: Any) -> Leftovers | None:
    return next((left for left in _left[:] if left.are_among(arguments)), None)


def _dispatching(handler: Handler) -> stand_ins.Handler:
    """Wrap a handler so that it runs paused, and only for the calls of a thread that records."""

    def dispatch(op: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
        recorder = thread.recorder
        if recorder is None or thread.paused:
            if _left and not thread.paused and (left := _following((args, kwargs))):
                handle = partial(handler, left.recorder, op, real, args, kwargs)
                return left.record(op, handle, handler in _EVALUATING)
            unrecorded.calls += not thread.paused
            return real(*args, **kwargs)
        thread.paused = True
        try:
            return handler(recorder, op, real, args, kwargs)  # type: ignore[arg-type]
        finally:
            thread.paused = False

    return dispatch


_OP, _OPAQUE = _dispatching(calls.op), _dispatching(calls.opaque)
_REAL_AT = vars(mx.array)["at"]


def _compile(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    return CompiledStandIn(*args, **kwargs)


def _makes_opaque(recorder: object, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Wrap the function that a factory makes, whose insides are not MLX's Python API."""
    made = real(*args, **kwargs)
    if thread.paused:
        return made
    if isinstance(made, tuple):  # with its metadata
        return (StandIn(name, made[0], _OPAQUE), *made[1:])
    return StandIn(name, made, _OPAQUE)


def _at(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    return _At(recorder.alias(args[0]))


class _At:
    """Replaces `array.at`, which keeps its array and index where we cannot read them."""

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

        return lambda value: _OP(f"array.at.{name}", update, (self._array, *self._index, value), {})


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
    """Return the handler that records a name, or None if the name is left alone."""
    if name in IRRELEVANT or name in RECORDED_WHEN_CALLED:
        return None
    return _BY_NAME.get(name) or _BY_NAMESPACE.get(name.partition(".")[0], calls.op)


def _dispatch_for(name: str) -> stand_ins.Handler | None:
    handler = handler_for(name)
    if handler is _makes_opaque:  # on any thread, since one that records may call what it makes
        return partial(_makes_opaque, None)
    return None if handler is None else _dispatching(handler)


def _kernel_call(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    return calls.opaque(recorder, name, args[0], args[1:], kwargs)


def _before_read(array: mx.array) -> None:
    if (recorder := active()) is not None:
        with paused():
            _read(recorder, array)
    elif not thread.paused and (left := _following(array)):
        left.record("eval", lambda: _read(left.recorder, array), evaluates=True)


def _read(recorder: Recorder, array: mx.array) -> None:
    evaluations.evaluate(recorder, [array], lambda: mx.eval(array), Use.READ)


_INTERCEPTOR = Interceptor(
    handler_for=_dispatch_for,
    transformed_call=_dispatching(transforms.transformed_call),
    kernel_call=_dispatching(_kernel_call),
    before_read=_before_read,
    is_active=lambda: active() or (_left and not thread.paused),
)


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Record this thread's MLX calls for a block."""
    try:
        with (
            patched(_INTERCEPTOR),
            setting(recorder=recorder, paused=False, pending=None, nodes=None),
        ):
            recorder.note_existing()
            yield
    finally:
        recorder.registry.clear()


@contextmanager
def recording_everywhere(recorder: Recorder) -> Iterator[None]:
    """Record the MLX calls of every thread that has no recording, those started later included."""
    with patched(_INTERCEPTOR):
        try:
            _shared.append(recorder)
            ThreadState.recorder = recorder
            yield
        finally:
            _shared[:] = [other for other in _shared if other is not recorder]
            ThreadState.recorder = _shared[-1] if _shared else None


@contextmanager
def recording_with_others(recorder: Recorder) -> Iterator[None]:
    """Record this thread and the others, going on with what the last recording left.

    The recorder keeps its arrays at the end, for `follow_leftovers`.
    """
    with (
        recording_everywhere(recorder),
        setting(recorder=recorder, paused=False, pending=None, nodes=None),
    ):
        with paused():
            recorder.note_existing()
            for left in _left[:]:
                left.hand_to(recorder)
        yield


def follow_leftovers(recorder: Recorder, is_checked: Callable[[str], bool]) -> None:
    """Go on recording the calls that take arrays which a recording leaves unevaluated."""
    with paused():
        recorder.note_made()
        has_any = leftovers.are_in(recorder)
    if not has_any:
        recorder.registry.clear()
        return

    def end() -> None:
        _left[:] = [other for other in _left if other is not left]
        recorder.registry.clear()
        patches.close()

    patches, left = ExitStack(), Leftovers(recorder, is_checked, end)
    patches.enter_context(patched(_INTERCEPTOR))
    _left.append(left)


@atexit.register
def drop_leftovers() -> None:
    """Stop following all leftovers, which takes the patch out of MLX."""
    for left in _left[:]:
        left.end()

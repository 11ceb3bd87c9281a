"""Everything that differs between MLX versions, or rests on how MLX is built."""

import functools
import gc
import platform
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.backend import VERSION
from mlxnan.core import interrupts

# A plain list in older versions, and a per-thread object that cannot be assigned to in newer ones.
_RANDOM_STATE_TYPE = getattr(mx.random, "_RandomState", None)
_FUNCTION_IS_HELD_FIRST = gc.get_referents(mx.vmap(abs))[-1] is not abs
_CONSTANTS_ARE_PER_TRACE = VERSION >= (0, 29, 3)
_synchronize = mx.synchronize  # taken before MLX is patched


def is_random_state(value: Any) -> bool:
    """Return whether a value is `mx.random.state`, so that a walk of a tree can enter it."""
    return type(value) is _RANDOM_STATE_TYPE


def may_be_a_key(value: Any) -> bool:
    """Return whether an array, or what stands for one, has the shape and dtype of a random key."""
    return bool((value.shape, value.dtype) == ((2,), mx.uint32))


def random_key() -> mx.array:
    """Return the key that this thread's next draw will split, to record it or go back to it."""
    return mx.random.state[0]


def set_random_key(key: mx.array) -> None:
    """Continue this thread's random stream from an earlier `random_key()`."""
    high, low = key.tolist()
    mx.random.seed(high << 32 | low)


def transformed_type() -> type:
    """Return the type of what `mx.compile`, `mx.grad` and the like give, to patch its calls."""
    return type(mx.grad(abs))


def held_by(function: Any) -> list[Any]:
    """Return what a function holds: a transform's settings and body, or a body and its rules."""
    held = gc.get_referents(function)[1:]  # its type comes first
    if type(function).__name__ != "gc_func":
        return held
    held = held[1:]  # older versions hold a C++ callable next
    return [*held[1:], held[0]] if _FUNCTION_IS_HELD_FIRST else held


def encode_trace_id(number: int) -> Any:
    """Put a trace's id in a form that a compiled function returns from each call of that trace.

    Before 0.29.3 every call gets the constants of the function's first trace, so there the number
    is the width of an empty array, which joins no kernel and is read without evaluating.
    """
    return number if _CONSTANTS_ARE_PER_TRACE else mx.array(np.empty((0, number), np.uint8))


def decode_trace_id(given: Any) -> int:
    """Reverse `encode_trace_id`, to learn which trace a call used."""
    return given if _CONSTANTS_ARE_PER_TRACE else given.shape[1]  # type: ignore[no-any-return]


def outputs_may_vary() -> bool:
    """Return whether a function's traces may return different numbers of arrays, unpadded."""
    return _CONSTANTS_ARE_PER_TRACE


def can_share_traces(captured_outputs: Any) -> bool:
    """Return whether two `mx.compile(f)` may share traces. Before 0.29.3, `outputs=` crashes."""
    return _CONSTANTS_ARE_PER_TRACE or captured_outputs is None


def kernel_folder(temp: str | Path) -> Path:
    """Return where the CPU back end caches its kernels under `temp`, so that we can read them."""
    return Path(temp) if VERSION < (0, 29) else Path(temp, "mlx", mx.__version__, "cpu")


def device_info() -> dict[str, Any]:
    """Return facts about the default device. Older versions have them only for Metal."""
    if hasattr(mx, "device_info"):
        return dict(mx.device_info())
    return dict(mx.metal.device_info()) if mx.metal.is_available() else {}


def platform_name() -> str:
    """Name the MLX version and the chip, for a report that blames MLX."""
    on_gpu = mx.default_device() == mx.Device(mx.gpu)
    chip = device_info().get("device_name") or platform.machine()
    return f"MLX {mx.__version__} on {chip}{'' if on_gpu else ' (CPU)'}"


def memory_limit() -> int:
    """Return MLX's memory limit in bytes. Older versions tell it only when it is set."""
    if hasattr(mx, "get_memory_limit"):
        return int(mx.get_memory_limit())
    limit = int(mx.set_memory_limit(1 << 62))
    mx.set_memory_limit(limit)
    return limit


def may_crash_on_other_values(op: str) -> bool:
    """Return whether an edited replay could abort the process at `op`."""
    is_old = VERSION < (0, 32)  # a failed factorisation aborts, and so can a jvp of added ops
    return is_old and (op == "jvp" or (op.startswith("linalg.") and op != "linalg.norm"))


@functools.cache
def eigh_reads_upper(uplo: str) -> bool:
    """Return whether `eigh` reads the upper triangle. Older versions mix the two up."""
    values = mx.linalg.eigvalsh(mx.array([[0.0, 1.0], [0.0, 0.0]]), uplo, stream=mx.cpu)
    return any(values.tolist())


def integer_division_floors() -> bool:
    """Return whether `//` rounds integers down. Older versions round them towards 0."""
    return bool((mx.array(-1) // 2).item())


def finish_failed_evaluation() -> None:
    """Wait for running ops. Call it in the `except`, while the traceback still holds the arrays.

    Older versions raise while the ops before the refused one still run, and those would write to
    freed memory.
    """
    for stream in mx.default_stream(mx.default_device()), mx.default_stream(mx.cpu):
        try:
            _synchronize(stream)
        except RuntimeError as error:  # a stream beside the default one tells of the failure again
            interrupts.pass_on(error)

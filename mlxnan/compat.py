"""Everything that differs between MLX versions, or rests on how MLX is built."""

import gc
import platform
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.backend import VERSION

# A plain list in older versions, and a per-thread object that cannot be assigned to in newer ones.
_RANDOM_STATE_TYPE = getattr(mx.random, "_RandomState", None)
_FUNCTION_IS_HELD_FIRST = gc.get_referents(mx.vmap(abs))[-1] is not abs
_CONSTANTS_ARE_PER_TRACE = VERSION >= (0, 29, 3)
_synchronize = mx.synchronize  # taken before MLX is patched


def is_random_state(value: Any) -> bool:
    """Is this `mx.random.state`, in the versions where it is not a list?"""
    return type(value) is _RANDOM_STATE_TYPE


def random_key() -> mx.array:
    """The key from which this thread's next draw splits its own."""
    return mx.random.state[0]


def set_random_key(key: mx.array) -> None:
    """Continue this thread's random stream from an earlier `random_key()`."""
    high, low = key.tolist()
    mx.random.seed(high << 32 | low)


def transformed_type() -> type:
    """The type of what `mx.compile`, `mx.grad`, `mx.vmap` and `mx.checkpoint` return."""
    return type(mx.grad(abs))


def held_by(function: Any) -> list[Any]:
    """What a transformed function holds (settings, then function) or a custom one (then rules)."""
    held = gc.get_referents(function)[1:]  # its type comes first
    if type(function).__name__ != "gc_func":
        return held
    held = held[1:]  # older versions hold a C++ callable next
    return [*held[1:], held[0]] if _FUNCTION_IS_HELD_FIRST else held


def to_ticket(number: int) -> Any:
    """A number in a form that a compiled function gives back from the trace that a call used.

    Before 0.29.3 every call gets the constants of the function's first trace, so there the number
    is the width of an empty array, which joins no kernel and is read without evaluating.
    """
    return number if _CONSTANTS_ARE_PER_TRACE else mx.array(np.empty((0, number), np.uint8))


def from_ticket(ticket: Any) -> int:
    """The number in what `to_ticket` made."""
    return ticket if _CONSTANTS_ARE_PER_TRACE else ticket.shape[1]  # type: ignore[no-any-return]


def outputs_may_vary() -> bool:
    """May the traces of one function return different numbers of arrays?"""
    return _CONSTANTS_ARE_PER_TRACE


def can_share_traces(captured_outputs: Any) -> bool:
    """Before 0.29.3, a second `mx.compile(f, outputs=...)` crashes on a trace of the first."""
    return _CONSTANTS_ARE_PER_TRACE or captured_outputs is None


def kernel_folder(temp: str | Path) -> Path:
    """Where the CPU back end keeps the kernels that it builds, given the temporary folder."""
    return Path(temp) if VERSION < (0, 29) else Path(temp, "mlx", mx.__version__, "cpu")


def device_info() -> dict[str, Any]:
    """Facts about the default device. Older versions have them only for Metal."""
    if hasattr(mx, "device_info"):
        return dict(mx.device_info())
    return dict(mx.metal.device_info()) if mx.metal.is_available() else {}


def platform_name() -> str:
    """The MLX version and the chip, for a report that blames MLX."""
    on_gpu = mx.default_device() == mx.Device(mx.gpu)
    chip = device_info().get("device_name") or platform.machine()
    return f"MLX {mx.__version__} on {chip}{'' if on_gpu else ' (CPU)'}"


def memory_limit() -> int:
    """In bytes. Older versions tell it only when it is set."""
    if hasattr(mx, "get_memory_limit"):
        return int(mx.get_memory_limit())
    limit = int(mx.set_memory_limit(1 << 62))
    mx.set_memory_limit(limit)
    return limit


def may_crash_on_other_values(op: str) -> bool:
    """Before 0.32, a failed factorisation aborts the process, and so can a jvp of added ops."""
    is_old = VERSION < (0, 32)
    return is_old and (op == "jvp" or (op.startswith("linalg.") and op != "linalg.norm"))


def finish_failed_evaluation() -> None:
    """Call it in the `except` of an evaluation, while the traceback still holds the arrays.

    Older versions raise while the ops before the refused one still run, and those would write to
    freed memory.
    """
    _synchronize()
    _synchronize(mx.default_stream(mx.cpu))

"""Everything that differs between MLX versions, or rests on how MLX is built."""

import gc
import platform
from typing import Any

import mlx.core as mx

# A plain list in older versions, and a per-thread object that cannot be assigned to in newer ones.
_RANDOM_STATE_TYPE = getattr(mx.random, "_RandomState", None)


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
    """The Python objects inside a transformed or custom function, in MLX's order."""
    held = gc.get_referents(function)[1:]  # its type comes first
    if type(function).__name__ == "gc_func":  # older versions hold a C++ callable next
        return held[1:]
    return held


def platform_name() -> str:
    """The MLX version and the chip, for a report that blames MLX."""
    on_gpu = mx.default_device() == mx.Device(mx.gpu)
    chip = mx.device_info().get("device_name") or platform.machine()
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
    is_old = tuple(map(int, mx.__version__.split(".")[:2])) < (0, 32)
    return is_old and (op == "jvp" or (op.startswith("linalg.") and op != "linalg.norm"))

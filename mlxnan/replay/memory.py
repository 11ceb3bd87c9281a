"""How much more memory this process can take for arrays."""

import math
import re
import resource
import subprocess
import sys
from pathlib import Path

import mlx.core as mx

from mlxnan import compat
from mlxnan.core import interrupts


def limit() -> int:
    """Return the bytes that MLX should hold at most.

    On a Mac its own limit is nearly all of the RAM, and the GPU fails or swaps well before that.
    """
    own = compat.memory_limit()
    return int(min(own, compat.device_info().get("max_recommended_working_set_size", own)))


def free() -> float:
    """Return the bytes left under `limit`, and under what the system can still give."""
    on_the_card = compat.device_info().get("free_memory")  # only CUDA has memory of its own
    if on_the_card is None:
        outside = _left_on_macos() if sys.platform == "darwin" else _left_on_linux()
    else:
        outside = on_the_card
    return max(0, min(limit() - mx.get_active_memory(), outside + mx.get_cache_memory()))


def most_buffers() -> float:
    """Return how many arrays with data of their own the device can hold, however small."""
    return float(compat.device_info().get("resource_limit", math.inf))


def _left_on_macos() -> float:
    try:
        text = subprocess.run(["vm_stat"], capture_output=True, text=True, check=False).stdout
    except OSError as error:
        interrupts.pass_on(error)
        return math.inf
    pages = sum(map(int, re.findall(r"Pages (?:free|inactive|speculative): +(\d+)", text)))
    size = re.search(r"page size of (\d+)", text)
    return pages * int(size[1]) if size else math.inf


def _left_on_linux() -> float:
    left = [_number("/proc/meminfo", r"MemAvailable: +(\d+) kB", math.inf) * 1024]
    container = _number("/sys/fs/cgroup/memory.max", r"(\d+)", math.inf)
    left.append(container - _number("/sys/fs/cgroup/memory.stat", r"\banon (\d+)", 0))
    for kind, field in (resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize"):
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left.append(cap - _number("/proc/self/status", rf"{field}:\s+(\d+) kB", 0) * 1024)
    return min(left)


def _number(file: str, pattern: str, otherwise: float) -> float:
    try:
        found = re.search(pattern, Path(file).read_text())
    except OSError as error:
        interrupts.pass_on(error)
        return otherwise
    return int(found[1]) if found else otherwise

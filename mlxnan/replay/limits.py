"""The limits of size, memory and time within which a diagnosis stays."""

import itertools
import math
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx

from mlxnan import compat
from mlxnan.core import budget, interrupts, ranks
from mlxnan.core.budget import Budget
from mlxnan.graph import devices
from mlxnan.graph.nodes import Graph
from mlxnan.graph.ops import display_name
from mlxnan.graph.walk import walk
from mlxnan.replay.taps import Tap
from mlxnan.report.words import location

MOST_OPS = 200_000
# Of the free memory, for the arrays that are kept. Each later replay needs about a step's worth.
_SHARE = 0.5
_BYTES_AN_OP = 60_000  # of the graphs of one replay, for an op under grad
_ALWAYS_THERE = 16 << 20  # a diagnosis as small as this does not ask
_BATCH_BYTES = 4 << 20
_BATCH_ARRAYS = 2000
# In seconds. Metal ends a process whose GPU has waited about 5 s for a collective.
_LONGEST_PAUSE_ON_METAL = 3.0


class TooLarge(Exception):
    """A replay would pass a limit. The message is for the user."""


def check_length(graph: Graph) -> None:
    """Raise `TooLarge` if the graph has too many ops to search."""
    ops = sum(1 for _ in itertools.islice(walk(graph.nodes), MOST_OPS + 1))
    most = MOST_OPS
    if ops * _BYTES_AN_OP > _ALWAYS_THERE:
        most = min(most, int(max(free_memory(), _ALWAYS_THERE) / _BYTES_AN_OP))
    if ops > most:
        where = " in the free memory" if most < MOST_OPS else ""
        raise TooLarge(
            f"This evaluation has more than {most:,} ops, which is the most that mlxnan searches"
            f"{where}. Evaluate more often to get the origin."
        )


def check_count(arrays: int) -> None:
    """Raise `TooLarge` if the device cannot keep so many arrays, and those of a replay too."""
    most = compat.device_info().get("resource_limit", math.inf)  # of arrays, however small
    if arrays > _SHARE * most:
        raise TooLarge(
            f"This evaluation has {arrays:,} arrays, and the GPU can hold only "
            f"{most:,.0f} at once. Evaluate more often to get the origin."
        )


class Room:
    """A share of the free memory, for what is allocated from now on."""

    def __init__(self, share: float = _SHARE) -> None:
        self._share, self._before = share, mx.get_active_memory()
        self._bytes: float | None = None

    def has_space(self, size: int = 0) -> bool:
        """Return whether `size` more bytes fit beside what has been taken."""
        taken = mx.get_active_memory() - self._before
        if self._bytes is None and taken + size > _ALWAYS_THERE:
            self._bytes = max(self._share * (free_memory() + taken), _ALWAYS_THERE)
        return self._bytes is None or taken + size <= self._bytes

    def require(self, size: int) -> None:
        """Raise `TooLarge` unless `size` more bytes fit."""
        if not self.has_space(size):
            raise TooLarge("An experiment would not fit in the free memory.")


def room_for_an_experiment() -> Room:
    """Return the memory for one replay that keeps nothing. The rest is for steps inside ops."""
    return Room(0.75)


def shortage(first: Tap | None) -> TooLarge:
    """Return the error for a search that does not fit. It names `first`, the first NaN seen."""
    text = "Searching for the origin would take over half the free memory. Try a smaller batch."
    if first is None or first.visit is None or (frame := first.visit.site.frame) is None:
        return TooLarge(text)
    module = f" in {name}" if (name := first.visit.site.module_name) else ""
    op = ("the gradient of " if first.backward else "") + display_name(first.visit.node)
    return TooLarge(
        f"{text} The first NaN on the way to the result is in {op}{module}, at "
        f"{location(frame)}. No replay has shown that it is the cause."
    )


def eval_in_batches(
    pending: dict[int, mx.array], room: Room | None = None
) -> Iterator[dict[int, mx.array]]:
    """Evaluate and yield `pending` in pieces, emptying it, so that arrays are freed early.

    Raises `TooLarge` before a piece that does not fit in `room`.
    """
    piece: dict[int, mx.array] = {}
    size = 0
    for i in list(pending):
        piece[i] = pending.pop(i)
        size += piece[i].nbytes
        if size >= _BATCH_BYTES or len(piece) >= _BATCH_ARRAYS or not pending:
            budget.check()
            if room is not None:
                room.require(size)
            devices.evaluate(list(piece.values()))
            yield piece
            piece, size = {}, 0


def bearable_budget(seconds: float, started: float | None = None) -> Budget:
    """Return a budget of `seconds`, or a shorter one if other ranks cannot wait that long."""
    if ranks.own() and mx.metal.is_available() and mx.default_device() == mx.Device(mx.gpu):
        seconds = min(seconds, _LONGEST_PAUSE_ON_METAL)
    return Budget(seconds, started)


def memory_limit() -> int:
    """Return the bytes that MLX should hold at most.

    On a Mac its own limit is nearly all of the RAM, and the GPU fails or swaps well before that.
    """
    own = compat.memory_limit()
    return int(min(own, compat.device_info().get("max_recommended_working_set_size", own)))


def free_memory() -> float:
    """Return the bytes left under `memory_limit`, and under what the system can still give."""
    outside = compat.device_info().get("free_memory")  # only CUDA has memory of its own
    if outside is None:
        outside = _left_on_macos() if sys.platform == "darwin" else _left_on_linux()
    return max(0, min(memory_limit() - mx.get_active_memory(), outside + mx.get_cache_memory()))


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

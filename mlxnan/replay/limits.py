"""The limits of size, memory and time within which a diagnosis stays."""

import itertools
import math
import re
import resource
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import mlx.core as mx

from mlxnan import compat
from mlxnan.checks.pieces import pieces, program_peak
from mlxnan.core import budget, interrupts, ranks
from mlxnan.core.budget import Budget
from mlxnan.graph import devices
from mlxnan.graph.nodes import Graph
from mlxnan.graph.walk import walk

K = TypeVar("K")

MOST_OPS = 200_000
_SHARE = 0.5
_BYTES_AN_OP = 60_000  # of the graphs of one replay, for an op under grad
_ALWAYS_THERE = 16 << 20  # a diagnosis as small as this does not ask
_KEPT_IN_THE_PEAK, _ALWAYS_KEPT = 10, 2 << 20
_ARRAYS_TO_HEAL = 16
_NO_ROOM = "An experiment would not fit in the free memory."
_NO_ROOM_TO_SEARCH = (
    "So many arrays are not finite that telling them apart would not fit in the free memory."
)
# In seconds. Metal ends a process whose GPU has waited about 5 s for a collective.
_LONGEST_PAUSE_ON_METAL = 3.0


class TooLarge(Exception):
    """A replay would pass a limit. The message is for the user."""


def check_length(graph: Graph) -> None:
    """Raise `TooLarge` if the graph has too many ops to search."""
    ops = sum(1 for _ in itertools.islice(walk(graph.nodes), MOST_OPS + 1))
    most = MOST_OPS
    if ops * _BYTES_AN_OP > _ALWAYS_THERE:  # graphs are no arrays, so MLX's limit is not theirs
        left = min(_left_on_the_host() + mx.get_cache_memory(), MOST_OPS * _BYTES_AN_OP)
        most = min(most, int(max(left, _ALWAYS_THERE) / _BYTES_AN_OP))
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
    """A share of the free memory, or `least` bytes, for what is allocated from now on."""

    def __init__(self, share: float = _SHARE, least: int = 0, shortage: str = _NO_ROOM) -> None:
        self._share, self._before = share, mx.get_active_memory()
        self._least, self._shortage = max(least, _ALWAYS_THERE), shortage
        self._bytes: float | None = None

    def has_space(self, size: int = 0) -> bool:
        """Return whether `size` more bytes fit beside what has been taken."""
        taken = mx.get_active_memory() - self._before
        if self._bytes is None and taken + size > self._least:
            self._bytes = max(self._share * (free_memory() + taken), self._least)
        return self._bytes is None or taken + size <= self._bytes

    def require(self, size: int) -> None:
        """Raise `TooLarge` unless `size` more bytes fit."""
        if not self.has_space(size):
            raise TooLarge(self._shortage)


def room_for_an_experiment() -> Room:
    """Return the memory for one replay that keeps nothing. The rest is for steps inside ops."""
    return Room(0.75)


def room_for_a_search(largest: int, is_last_resort: bool) -> Room:
    """Return the memory for the replays of a search, whose largest array has so many bytes.

    The last resort always gets what the step itself has just taken, and the arrays to heal one op.
    """
    step = program_peak() - mx.get_active_memory()
    least = step + _ARRAYS_TO_HEAL * largest if is_last_resort else 0
    return Room(0.9, least, _NO_ROOM_TO_SEARCH)


def bytes_to_keep() -> int:
    """Return how much of a replay's arrays may stay in memory, to spare computing them again."""
    share = program_peak() // _KEPT_IN_THE_PEAK
    if share > _ALWAYS_THERE:
        share = int(min(share, max(free_memory() / 4, _ALWAYS_THERE)))
    return max(share, _ALWAYS_KEPT)


def eval_in_batches(
    pending: dict[K, mx.array], room: Room | None = None, unseen: Mapping[K, int] | None = None
) -> Iterator[dict[K, mx.array]]:
    """Evaluate and yield `pending` in pieces, emptying it, so that arrays are freed early.

    `unseen` are the bytes that some take on the way. Raises `TooLarge` before a piece that does not
    fit in `room`.
    """
    extra = unseen or {}
    for keys in pieces(list(pending), lambda key: pending[key].nbytes + extra.get(key, 0)):
        piece = {key: pending.pop(key) for key in keys}
        budget.check()
        if room is not None:
            room.require(sum(array.nbytes for array in piece.values()))
        devices.evaluate(list(piece.values()))
        yield piece
        piece.clear()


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
        outside = _left_on_the_host()
    return max(0, min(memory_limit() - mx.get_active_memory(), outside + mx.get_cache_memory()))


def _left_on_the_host() -> float:
    return _left_on_macos() if sys.platform == "darwin" else _left_on_linux()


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

"""How large a graph a diagnosis takes on. Past that it says so, and the program goes on."""

import itertools
import re
from pathlib import Path

import mlx.core as mx

from mlxnan import compat
from mlxnan.diagnose import knowledge
from mlxnan.diagnose.taps import Signal
from mlxnan.graph.nodes import Graph, walk
from mlxnan.report.words import location

MOST_OPS = 200_000
# Of the free memory, for the arrays that are kept. Each later replay needs about a step's worth.
_SHARE = 0.5
_BYTES_AN_OP = 60_000  # of the graphs of one replay, for an op under grad
_ALWAYS_THERE = 16 << 20  # a diagnosis as small as this does not ask


class TooLarge(Exception):
    """The message is for the user."""


def check_length(graph: Graph) -> None:
    ops = sum(1 for _ in itertools.islice(walk(graph.nodes), MOST_OPS + 1))
    most = MOST_OPS
    if ops * _BYTES_AN_OP > _ALWAYS_THERE:
        most = min(most, int(max(_free_memory(), _ALWAYS_THERE) / _BYTES_AN_OP))
    if ops > most:
        raise TooLarge(
            f"This evaluation has more than {most:,} ops, which is the most that mlxnan searches"
            f"{' in the free memory' * (most < MOST_OPS)}. Evaluate more often to get the origin."
        )


class Room:
    """The memory that one observation may take, counted from now."""

    def __init__(self) -> None:
        self._before = mx.get_active_memory()
        self._bytes: float | None = None

    def is_used_up(self) -> bool:
        taken = mx.get_active_memory() - self._before
        if self._bytes is None and taken > _ALWAYS_THERE:
            self._bytes = _SHARE * (_free_memory() + taken)
        return self._bytes is not None and taken > self._bytes


def shortage(first: Signal | None) -> TooLarge:
    """`first` is where NaN is first seen on the way, which takes no memory to know."""
    text = "Searching for the origin would take over half the free memory. Try a smaller batch."
    if first is None or first.visit is None or (frame := first.visit.site.frame) is None:
        return TooLarge(text)
    module = f" in {name}" if (name := first.visit.site.module_name) else ""
    op = "the gradient of " * first.backward + knowledge.name(first.visit.node)
    return TooLarge(
        f"{text} The first NaN on the way to the result is in {op}{module}, at "
        f"{location(frame)}. No replay has shown that it is the cause."
    )


def _free_memory() -> float:
    """Under MLX's limit, and where the system tells, under what it has left."""
    under_the_limit = compat.memory_limit() - mx.get_active_memory()
    return max(0, min(under_the_limit, _left_on_linux() + mx.get_cache_memory()))


def _left_on_linux() -> float:
    available = _number("/proc/meminfo", r"MemAvailable: +(\d+) kB") * 1024
    allowed = _number("/sys/fs/cgroup/memory.max", r"(\d+)")  # of a container
    if allowed < float("inf"):
        allowed -= _number("/sys/fs/cgroup/memory.stat", r"\banon (\d+)", 0)
    return min(available, allowed)


def _number(file: str, pattern: str, otherwise: float = float("inf")) -> float:
    try:
        found = re.search(pattern, Path(file).read_text())
    except OSError:
        return otherwise
    return int(found[1]) if found else otherwise

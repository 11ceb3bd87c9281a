"""One replay in which every tapped array is kept, and reruns of it with some of them changed."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import mlx.core as mx

from mlxnan import checks
from mlxnan.containment import Containment, suppressed
from mlxnan.core import progress
from mlxnan.core.budget import Budget
from mlxnan.graph import ops
from mlxnan.graph.dag import Dag
from mlxnan.graph.nodes import Graph, Var
from mlxnan.graph.walk import Visit
from mlxnan.replay import limits
from mlxnan.replay.taps import LazyTaps, Tap, TapEdit

# The limits of one search.
_MOST_REPLAYS = 48
_ALWAYS = 4  # replays, however long they take
_MOST_SECONDS = 20.0


class TappedRun:
    """The taps from which the wanted values are computed: their arrays and their links.

    `bad`, `with_nan` and `all_nan` are sets of taps. `repeats` takes each tap that is just
    another one again, as most operands are, to that one. The two share their entry in `values`.
    """

    def __init__(self, graph: Graph, wanted: list[Var]) -> None:
        self.graph, self.wanted = graph, wanted
        limits.check_length(graph)
        progress.replaying()
        lazy = LazyTaps(graph, wanted)
        self.taps = lazy.taps
        self.results = dict(zip(wanted, lazy.results, strict=True))
        # Taps that lead nowhere are left out. Inside `vmap` they could not be evaluated.
        self.parents, self.repeats = _links_and_repeats(lazy)
        order = sorted(self.parents)
        pending = {i: lazy.arrays[i] for i in order if i not in self.repeats}
        lazy.close()
        limits.check_count(len(pending))
        self.bad: set[int] = set()
        self.with_nan: set[int] = set()
        self.all_nan: set[int] = set()
        self.values: dict[int, mx.array] = {}
        self._nans: dict[tuple[tuple[int, ...], mx.Dtype], mx.array] = {}
        kept = self._evaluate(pending)
        for i in order:
            source = self.repeats.get(i, i)
            for group in self.bad, self.with_nan, self.all_nan:
                if source in group:
                    group.add(i)
            if kept is not None:
                self.values[i] = kept[i] if source == i else self.values[source]
        if kept is None:
            raise limits.shortage(self._first_on_the_way())

    def _evaluate(self, pending: dict[int, mx.array]) -> dict[int, mx.array] | None:
        """Scan all of the arrays. They are returned if there is room for them."""
        room = limits.Room()
        kept: dict[int, mx.array] | None = {}
        for piece in limits.eval_in_batches(pending):
            for i in self.nonfinite(piece):
                piece[i] = self._note_bad(i, piece[i])
            if kept is not None:
                kept.update(piece)
                kept = kept if room.has_space() else None
        return kept

    def _note_bad(self, i: int, array: mx.array) -> mx.array:
        """Record a bad tap, and return its array. One that is all NaN takes no memory."""
        self.bad.add(i)
        if nans := checks.statistics(array).nan:
            self.with_nan.add(i)
        if nans < array.size or array.dtype == mx.complex64:
            return array
        self.all_nan.add(i)
        kind = tuple(array.shape), array.dtype
        if kind not in self._nans:
            self._nans[kind] = mx.broadcast_to(mx.array(math.nan, array.dtype), array.shape)
        return self._nans[kind]

    def _first_on_the_way(self) -> Tap | None:
        """Return the earliest tap from which an unbroken chain of NaN leads to a result."""
        ends = [i for i in self.results.values() if i in self.with_nan]
        on_the_way = self.ancestors(ends, self.with_nan)
        return self.taps[min(on_the_way)] if ends else None

    def nonfinite(self, arrays: dict[int, mx.array]) -> set[int]:
        """Return the taps whose arrays hold a NaN or an Inf."""
        flags = checks.nonfinite(list(arrays.values()))
        return {i for i, flag in zip(arrays, flags, strict=True) if flag}

    def replay(self, edit: TapEdit) -> None:
        """Build the graph again, lazily, passing each observed tap through `edit`."""
        progress.replaying()
        LazyTaps(
            self.graph, self.wanted, lambda i, x: edit(i, x) if i in self.values else x
        ).close()

    def ancestors(self, taps: Iterable[int], through: Container[int]) -> set[int]:
        """Return the taps, and all that they come from by way of `through` only."""
        return _reachable(taps, self.parents, through)

    def descendants(self, taps: Iterable[int], through: Container[int]) -> set[int]:
        """Return the taps, and all that come from them by way of `through` only."""
        return _reachable(taps, self._children, through)

    @cached_property
    def _children(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for i in self.values:
            for parent in self.parents[i]:
                found[parent].append(i)
        return found

    def first_reader(self, i: int) -> int:
        """Return the earliest tap that is computed from tap `i`."""
        return self._children[i][0]

    def path_to(self, end: int, through: Container[int]) -> list[int]:
        """Return a chain of taps in `through` that ends at `end`, as long as it can be."""
        path = [end]
        while earlier := [i for i in self.parents[path[-1]] if i in through]:
            path.append(max(earlier))
        return path[::-1]

    @cached_property
    def by_visit(self) -> dict[Visit | None, list[int]]:
        found = defaultdict(list)
        for i in self.values:
            found[self.taps[i].visit].append(i)
        return found

    @cached_property
    def operands(self) -> dict[Visit | None, list[int]]:
        """The forward operands of each op, in the order of its arguments."""
        found: dict[Visit | None, dict[int, int]] = defaultdict(dict)
        for i in self.values:
            tap = self.taps[i]
            if tap.side == "operand" and not tap.derivative:
                found[tap.visit][tap.position] = i
        return {visit: [ports[n] for n in sorted(ports)] for visit, ports in found.items()}


def _reachable(
    taps: Iterable[int], edges: dict[int, list[int]], through: Container[int]
) -> set[int]:
    found = set(taps)
    stack = list(found)
    while stack:
        new = {i for i in edges[stack.pop()] if i in through and i not in found}
        found.update(new)
        stack += new
    return found


def links(lazy: LazyTaps) -> dict[int, list[int]]:
    """Return, for each tap behind the results, those that MLX computes it from."""
    return _links_and_repeats(lazy)[0]


def _links_and_repeats(lazy: LazyTaps) -> tuple[dict[int, list[int]], dict[int, int]]:
    """Return the links, and for each tap that is the very array of a parent, that parent."""
    dag = Dag(lazy.arrays)
    number = {name: i for i, name in enumerate(dag.names)}
    parents: dict[int, list[int]] = {}
    repeats: dict[int, int] = {}
    stack = list(lazy.results)
    while stack:
        i = stack.pop()
        if i not in parents:
            parents[i] = [number[name] for name in dag.nearest(dag.names[i], number)]
            if (name := dag.repeated(dag.names[i], number)) is not None:
                repeats[i] = number[name]
            stack += parents[i]
    return parents, repeats


def op_name(tap: Tap) -> str:
    """Return the name of a tap's op, or "input"."""
    return ops.display_name(tap.visit.node) if tap.visit else "input"


def operands(tapped: TappedRun, i: int) -> list[int]:
    """Return the forward operands of a tap's op, in the order of its arguments."""
    return tapped.operands.get(tapped.taps[i].visit, [])


def value_of(tapped: TappedRun, i: int) -> int | None:
    """Return the tap of which this one is a gradient or a tangent, or else itself."""
    tap = tapped.taps[i]
    if not tap.derivative:
        return i
    value = replace(tap, derivative=())
    return next((j for j in tapped.by_visit[tap.visit] if tapped.taps[j] == value), None)


def unmoved(tapped: TappedRun, i: int) -> Iterator[int]:
    """Yield a tap, and those of which it is only a transpose, a slice or a cast."""
    while True:
        yield i
        tap, name = tapped.taps[i], op_name(tapped.taps[i])
        before = tapped.parents[i] if tap.side == "operand" else operands(tapped, i)
        is_move = tap.side == "operand" or name in ops.MOVES
        if tap.derivative or not is_move or not before:
            return
        i = before[0]


class _TooCostly(Exception):
    """A search has used up its replays."""


def until_out_of_replays() -> Containment:
    """Leave the block when the replays run out, or MLX refuses one, as for a singular matrix."""
    return suppressed(_TooCostly, RuntimeError)


class Replays:
    """The replays of one search. It has a budget of its own, to leave time for later ones."""

    def __init__(self, tapped: TappedRun) -> None:
        self._tapped, self._count, self._budget = tapped, 0, Budget(_MOST_SECONDS)

    def run(self, changed: dict[int, mx.array], wanted: Iterable[int]) -> dict[int, mx.array]:
        """Return the wanted taps, lazily, when the changed ones have other arrays."""
        is_late = self._count >= _ALWAYS and not self._budget.left
        if is_late or self._count >= _MOST_REPLAYS:
            raise _TooCostly
        self._count += 1
        found = dict.fromkeys(wanted)
        size = sum(self._tapped.values[i].nbytes for i in (*found, *changed))
        limits.room_for_an_experiment().require(size)

        def edit(i: int, array: mx.array) -> mx.array:
            array = changed.get(i, array)
            if i in found:
                found[i] = array
            return array

        self._tapped.replay(edit)
        return found

"""One replay in which every tapped array is scanned, and reruns of it with some of them changed."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property

import mlx.core as mx

from mlxnan import checks
from mlxnan.containment import Containment, suppressed
from mlxnan.core import progress
from mlxnan.core.budget import Budget
from mlxnan.graph import devices, ops
from mlxnan.graph.dag import Dag
from mlxnan.graph.nodes import Graph, Var
from mlxnan.graph.walk import Visit
from mlxnan.replay import limits
from mlxnan.replay.observed import Arrays, Layout, Observed
from mlxnan.replay.taps import LazyTaps, Tap, TapEdit

PinEdit = Callable[[int, mx.array, mx.array], mx.array]

_TINY = 256  # bytes, which is less than a tap takes in Python

# The limits of one search.
_MOST_REPLAYS = 48
_ALWAYS = 4  # replays, however long they take
_MOST_SECONDS = 20.0


class TappedRun:
    """The taps from which the wanted values are computed: their arrays and their links.

    `bad`, `with_nan`, `with_inf` and `all_nan` are sets of taps. `repeats` takes each tap that is
    just another one again, as most operands are, to that one. With `with_losses`, the loss of each
    `value_and_grad` with a gradient among the taps is computed too, and `losses` has its tap.
    """

    def __init__(self, graph: Graph, wanted: list[Var], with_losses: bool = False) -> None:
        self.graph, self.wanted = graph, wanted
        limits.check_length(graph)
        progress.replaying()
        with closing(LazyTaps(graph, wanted, with_losses=with_losses)) as lazy:
            self.taps = lazy.taps
            self.results = dict(zip(wanted, lazy.results, strict=True))
            # Taps that lead nowhere are left out. Inside `vmap` they could not be evaluated.
            self.parents, self.repeats = _links_and_repeats(lazy)
            self.losses = {grad: i for grad, i in lazy.losses.items() if i in self.parents}
            self.values = Observed(graph, wanted, lazy, self.parents, self.repeats)
            self.layouts = self.values.layouts
            pending = {i: lazy.arrays[i] for i in self.values if i not in self.repeats}
        limits.check_count(len(pending))
        self.bad: set[int] = set()
        self.with_nan: set[int] = set()
        self.with_inf: set[int] = set()
        self.all_nan: set[int] = set()
        self._observe(pending)
        for group in self.bad, self.with_nan, self.with_inf, self.all_nan:
            group.update([i for i in self.repeats if self.values.source[i] in group])

    def _observe(self, pending: Arrays) -> None:
        """Scan all of the arrays, and keep what a search reads most: those from the fault on."""
        values, source = self.values, self.values.source
        results = {source[i] for i in self.results.values()}
        nans: dict[Layout, mx.array] = {}
        after: set[int] = set()  # a bad tap, or computed from one
        for piece in values.evaluate(pending):
            self._scan(piece)
            ends: Arrays = {}
            for i, array in piece.items():
                parents = [source[parent] for parent in self.parents[i]]
                if i in self.bad or not after.isdisjoint(parents):
                    after.add(i)
                is_first = i in self.bad and self.bad.isdisjoint(parents)
                if is_first:
                    values.favour(parents)
                if i in self.all_nan:
                    if (layout := self.layouts[i]) not in nans:
                        nan = mx.array(math.nan, layout.dtype)
                        nans[layout] = mx.broadcast_to(nan, layout.shape, stream=mx.cpu)
                    values.hold(i, nans[layout])
                elif array.nbytes <= _TINY or self._is_an_input(i):
                    values.hold(i, array)
                else:
                    values.offer(i, array, goes_first=i not in after)
                    if is_first or (i in results and i in self.bad):
                        ends[i] = array
            values.add_marks(ends)
        devices.evaluate(list(nans.values()))

    def _scan(self, piece: Arrays) -> None:
        bad = sorted(self.nonfinite(piece))
        self.bad.update(bad)
        for i, found in zip(bad, checks.statistics_of_each([piece[i] for i in bad]), strict=True):
            if found.nan:
                self.with_nan.add(i)
            if found.posinf or found.neginf:
                self.with_inf.add(i)
            if found.nan == found.size and self.layouts[i].dtype != mx.complex64:
                self.all_nan.add(i)

    def _is_an_input(self, i: int) -> bool:
        """Return whether a tap has the memory of an input, as each `weight.T` has."""
        tap, parents = self.taps[i], self.parents[i]
        if len(parents) == 1 and not tap.derivative and op_name(tap) in ops.TRANSPOSES:
            tap = self.taps[self.values.source[parents[0]]]
        return tap.side == "input"

    def nonfinite(self, arrays: Arrays) -> set[int]:
        """Return the taps whose arrays hold a NaN or an Inf."""
        flags = checks.nonfinite(list(arrays.values()))
        return {i for i, flag in zip(arrays, flags, strict=True) if flag}

    def only_for(self, var: Var) -> "TappedRun":
        """Return the run as if one value were wanted, and all that does not lead to it finite."""
        part = copy.copy(self)
        part.results = {var: self.results[var]}
        behind = self.ancestors([self.results[var]], self.values)
        part.bad, part.with_nan = self.bad & behind, self.with_nan & behind
        return part

    def rerun(self, wanted: Iterable[int], edit: TapEdit) -> Iterator[Arrays]:
        """Replay, passing each tap through `edit`. Yield in pieces what the ops give for some."""
        taps = set(wanted)
        way = self.values.given(taps, edit)
        return self.values.evaluate({i: way.pop(i) for i in taps}, way)

    def rerun_pinned(
        self, wanted: set[int], changed: set[int], edit: PinEdit, as_given: bool, reads: bool = True
    ) -> Iterator[Arrays]:
        """Replay with each tap as it was observed, but for the `changed` ones, and yield some.

        `edit` gets a changed tap, what its op gives, and if it `reads` that, what was observed.
        What is not held comes from a second replay, which runs alongside.
        """
        values, found, second = self.values, {}, dict[int, mx.array]()
        affected = self.descendants(changed, values)

        def is_fixed(i: int) -> bool:
            return i not in changed and (i in affected or values.held(i) is not None)

        # Before the first change, what an op gives is what it gave.
        needed = values.behind(wanted, is_fixed) & affected
        observed = values.lazily(needed if reads else needed - changed, second)

        def pin(i: int, given: mx.array) -> mx.array:
            seen = observed.get(i, values.held(i))
            passed = second.get(values.source[i], given) if seen is None else seen
            if i in changed and i in needed:
                passed = edit(i, given, passed)
            if i in wanted:
                found[i] = given if as_given else passed
            return passed

        way = values.given(wanted, pin, is_fixed)
        observed.clear()
        return values.evaluate(
            found, second, {i: x for i, x in way.items() if x is not found.get(i)}
        )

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
            if (tap := lazy.taps[i]).visit in lazy.losses and tap.objective == "gradient":
                stack.append(lazy.losses[tap.visit])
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

    def run(self, changed: Arrays, wanted: int) -> mx.array:
        """Return the array of one tap, when the changed ones have other arrays."""
        return next(self.stream(changed, [wanted]))[wanted]

    def stream(self, changed: Arrays, wanted: Iterable[int]) -> Iterator[Arrays]:
        """Yield the arrays of many taps in pieces, each as soon as it can be computed."""
        is_late = self._count >= _ALWAYS and not self._budget.left
        if is_late or self._count >= _MOST_REPLAYS:
            raise _TooCostly
        self._count += 1
        limits.room_for_an_experiment().require(sum(x.nbytes for x in changed.values()))
        for piece in self._tapped.rerun(wanted, changed.get):
            yield {i: changed.get(i, array) for i, array in piece.items()}

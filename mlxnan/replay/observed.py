"""The arrays of a tapped replay: a bounded share is kept, and the rest is computed again."""

from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.core import progress
from mlxnan.graph.nodes import Graph, Var
from mlxnan.replay import limits
from mlxnan.replay.taps import LazyTaps, Tap, TapEdit

Arrays = dict[int, mx.array]  # by tap


class Layout(NamedTuple):
    """What is known of an array without its values."""

    shape: tuple[int, ...]
    dtype: mx.Dtype
    size: int
    ndim: int
    nbytes: int

    @classmethod
    def of(cls, array: mx.array) -> "Layout":
        """Return an array's layout."""
        return cls(tuple(array.shape), array.dtype, array.size, array.ndim, array.nbytes)


class _Enough(Exception):
    """A replay has reached the last tap that is wanted."""


class Observed(Mapping[int, mx.array]):
    """Each tap's array. Reading one that is not held costs a replay, and `layouts` costs none.

    A tap that repeats another has the array of its `source`.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: list[Var],
        lazy: LazyTaps,
        parents: dict[int, list[int]],
        repeats: dict[int, int],
    ) -> None:
        self._graph, self._wanted, self._taps, self._parents = graph, wanted, lazy.taps, parents
        self._with_losses = bool(lazy.losses)
        self.source: dict[int, int] = {}
        self.layouts: dict[int, Layout] = {}
        for i in sorted(parents):
            self.source[i] = self.source[repeats[i]] if i in repeats else i
            self.layouts[i] = (
                self.layouts[repeats[i]] if i in repeats else Layout.of(lazy.arrays[i])
            )
        self.turn = {i: n for n, i in enumerate(_schedule(lazy.taps, parents, lazy.results))}
        largest = max((layout.nbytes for layout in self.layouts.values()), default=0)
        self._room = limits.room_for_a_search(largest, is_last_resort=len(wanted) == 1)
        self._allowance = limits.bytes_to_keep()
        self._free: Arrays = {}  # which take no memory of their own
        self._kept: OrderedDict[int, mx.array] = OrderedDict()  # in the order to drop them
        self._kept_bytes = 0
        self._first_to_go: deque[int] = deque()
        self._marks: Arrays = {}

    def __len__(self) -> int:
        return len(self.layouts)

    def __iter__(self) -> Iterator[int]:
        return iter(self.layouts)

    def __contains__(self, i: object) -> bool:
        return i in self.layouts

    def __getitem__(self, i: int) -> mx.array:
        return self.fetch([i])[i]

    def fetch(self, taps: list[int]) -> Arrays:
        """Return the arrays of a few taps, from one replay at most."""
        found = {i: array for i in taps if (array := self.held(i)) is not None}
        for source in (self.source[i] for i in found):
            if source in self._kept:
                self._kept.move_to_end(source)
        if missing := [i for i in taps if i not in found]:
            self._load({self.source[i] for i in missing})
            found |= {i: self._kept[self.source[i]] for i in missing}
        return found

    def held(self, i: int) -> mx.array | None:
        """Return a tap's array if that takes no replay."""
        source = self.source[i]
        return self._free.get(source, self._kept.get(source))

    def hold(self, i: int, array: mx.array) -> None:
        """Hold an array that takes no memory of its own."""
        self._free[i] = array

    def offer(self, i: int, array: mx.array, goes_first: bool) -> None:
        """Keep an array of the first replay if it fits, at the cost of those that go first."""
        while self._first_to_go and self._kept_bytes + array.nbytes > self._allowance:
            self._drop(self._first_to_go.popleft())
        if self._kept_bytes + array.nbytes <= self._allowance:
            self._keep(i, array)
            if goes_first:
                self._first_to_go.append(i)

    def favour(self, taps: Iterable[int]) -> None:
        """Make arrays that were offered stay."""
        for i in set(self._first_to_go).intersection(self.source[i] for i in taps):
            self._first_to_go.remove(i)

    def marks(self, i: int) -> mx.array:
        """Return an array with a tap's NaN and Inf. Its finite elements may be any."""
        self.mark([i])
        source = self.source[i]
        return self._marks[source] if source in self._marks else self[i]

    def mark(self, taps: Iterable[int]) -> None:
        """Get the `marks` of many taps in one replay."""
        sources = (self.source[i] for i in taps if self.held(i) is None)
        missing = {i for i in sources if i not in self._marks}
        for piece in self.stream(missing) if missing else ():
            self.add_marks(piece)

    def add_marks(self, arrays: Arrays) -> None:
        """Keep where these arrays are not finite, which mostly takes little memory."""
        self._marks |= masks.marks(arrays)

    def stream(self, taps: Iterable[int]) -> Iterator[Arrays]:
        """Yield the arrays of some taps in pieces, and keep none of them."""
        way: Arrays = {}
        return self.evaluate(self.lazily(taps, way), way)

    def lazily(self, taps: Iterable[int], way: Arrays | None = None) -> Arrays:
        """Return the arrays of some taps, lazy unless held. `way` gets those that lead to them."""
        found = {i: self.held(i) for i in taps}
        missing = {self.source[i] for i, array in found.items() if array is None}

        def edit(i: int, given: mx.array) -> mx.array:
            return given if (held := self.held(i)) is None else held

        given = self.given(missing, edit, lambda i: self.held(i) is not None)
        if way is not None:
            way |= given
        return {i: given[self.source[i]] if x is None else x for i, x in found.items()}

    def given(
        self, wanted: set[int], edit: TapEdit, is_fixed: Callable[[int], bool] = lambda i: False
    ) -> Arrays:
        """Replay lazily. Return what the ops give for the wanted taps and those `behind` them."""
        found: Arrays = {}
        if not wanted:
            return found
        way, last = self.behind(wanted, is_fixed), max(wanted)

        def noted(i: int, array: mx.array) -> mx.array:
            if i in wanted or (i in way and self.source[i] == i):
                found[i] = array
            array = edit(i, array) if i in self.layouts else array
            if i == last:
                raise _Enough
            return array

        progress.replaying()
        with suppress(_Enough):
            LazyTaps(self._graph, self._wanted, noted, self._with_losses).close()
        return {i: x for i, x in found.items() if i in wanted or self._runs(i, is_fixed)}

    def behind(self, wanted: set[int], is_fixed: Callable[[int], bool]) -> set[int]:
        """Return the taps that MLX reads to compute the wanted ones, if some have fixed arrays."""
        found, stack = set(wanted), list(wanted)
        while stack:
            new = [i for i in self._parents[stack.pop()] if i not in found]
            found.update(new)
            stack += [i for i in new if self._runs(i, is_fixed)]
        return found

    def _runs(self, i: int, is_fixed: Callable[[int], bool]) -> bool:
        """Return whether a tap's op is evaluated. Inside a transform no edit spares it that."""
        return i in self._transformed or not is_fixed(i)

    @cached_property
    def _transformed(self) -> Container[int]:
        return {i for i in self.layouts if (visit := self._taps[i].visit) and visit.transformed}

    def evaluate(self, wanted: Arrays, *ways: Arrays) -> Iterator[Arrays]:
        """Evaluate and yield `wanted` in pieces, emptying all arguments.

        The arrays of `ways` lead to them. Taken in turn, they are freed as in a plain run.
        """
        self._make_room(0)
        groups, pending = (*ways, wanted), {}
        for i in sorted(set().union(*groups), key=self.turn.__getitem__):
            for n, group in enumerate(groups):
                if i in group:
                    pending[i, n] = group.pop(i)
        for piece in limits.eval_in_batches(pending, self._room):
            if own := {i: array for (i, n), array in piece.items() if n == len(ways)}:
                yield own
                own.clear()

    def _load(self, needed: set[int]) -> None:
        """Compute taps again, with the nearest before them, which a caller tends to read next."""
        taps, size = set(needed), sum(self.layouts[i].nbytes for i in needed)
        queue, seen = deque(needed), set(needed)
        while queue:
            i = queue.popleft()
            if i not in taps and self.source[i] == i and self.held(i) is None:
                if 2 * (size + self.layouts[i].nbytes) > self._allowance:
                    break
                size += self.layouts[i].nbytes
                taps.add(i)
            queue += [parent for parent in self._parents[i] if parent not in seen]
            seen.update(self._parents[i])
        self._make_room(size)
        for piece in self.stream(taps):
            for i, array in piece.items():
                self._keep(i, array, is_read=i in needed)

    def _make_room(self, size: int) -> None:
        while self._kept and self._kept_bytes + size > self._allowance:
            self._drop(next(iter(self._kept)))

    def _keep(self, i: int, array: mx.array, is_read: bool = False) -> None:
        self._kept[i] = array
        self._kept.move_to_end(i, last=is_read)
        self._kept_bytes += array.nbytes

    def _drop(self, i: int) -> None:
        if i in self._kept:
            self._kept_bytes -= self._kept.pop(i).nbytes


def _schedule(taps: list[Tap], parents: dict[int, list[int]], results: list[int]) -> list[int]:
    """Return the taps in the order they were made, but each result as soon as it can be computed.

    So a weight is updated right after its gradient, and the gradients do not pile up.
    """
    ready: dict[int, int] = {}  # the last tap inside a transform that each one needs
    for i in sorted(parents):
        visit = taps[i].visit
        is_inside = visit is not None and (taps[i].derivative or visit.transformed)
        ready[i] = i if is_inside else max((ready[j] for j in parents[i]), default=-1)
    early = {i: ready[i] for i in results if ready[i] >= 0}
    order: dict[int, None] = {}
    for first in sorted(parents, key=lambda i: (early.get(i, i), i)):
        needed, stack = {first}, [first]
        while stack:
            new = [j for j in parents[stack.pop()] if j not in order and j not in needed]
            needed.update(new)
            stack += new
        order |= dict.fromkeys(sorted(needed))
    return list(order)

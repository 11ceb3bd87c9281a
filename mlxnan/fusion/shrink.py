"""Delta debugging, in a child: finds the fewest ops that, compiled alone, cause the failure.

Invariant: a region counts only if its compiled outputs, put into the eager replay, make the same
results bad. So a difference that is just rounding, and harms nothing, never misleads the search.
Every new fused kernel is slow to build, so the passes go from coarse to fine.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx

from mlxnan.checks.compare import close, same
from mlxnan.core.search import earliest_enough, shortest_prefix
from mlxnan.fusion import prebuild
from mlxnan.fusion.regions import Region, Unit, Units
from mlxnan.graph.nodes import Node
from mlxnan.replay.program import Program, compiled_calls, compiling, program_of
from mlxnan.replay.symptom import FailureTest

Wrong = dict[int, mx.array]  # compiled outputs that differ from the eager ones, by position


@dataclass(frozen=True)
class Verified:
    """A region that was seen to fail, in positions that mean the same in the parent."""

    call: int
    units: list[int]
    wrong: Wrong
    port: int  # the one among `wrong` to show
    # Of the smallest region. The parent's own eager values may have been summed in another order.
    arguments: list[mx.array] | None = None

    @property
    def smallest(self) -> bool:
        return self.arguments is not None


def search(symptom: FailureTest, earlier: list[Program]) -> Iterator[Verified]:
    """Yield ever smaller regions that fail, after the `earlier` programs have run."""
    prebuild.prebuild_kernels(earlier)
    calls = compiled_calls(symptom.graph)
    if not symptom.fails(hook=compiling(calls)):
        return
    call = earliest_enough(calls, lambda some: symptom.fails(hook=compiling(some)))[-1]
    shrinker = _Shrinker(symptom, call)
    for _ in shrinker.passes():
        yield shrinker.verified()
    if shrinker.wrong:
        yield shrinker.verified(smallest=True)


def _differences(program: Program) -> Wrong:
    pairs = enumerate(zip(program.compiled(), program.eager(), strict=True))
    return {i: compiled for i, (compiled, eager) in pairs if not same(compiled, eager)}


class _Shrinker:
    def __init__(self, symptom: FailureTest, call: Node) -> None:
        self.symptom, self.call = symptom, call
        self.whole = Units(program_of(symptom.graph, call))
        self.best: list[Unit] = self.whole.live
        self.wrong: Wrong = {}
        self._tried: dict[frozenset[Unit], bool] = {}

    def passes(self) -> Iterator[None]:
        """Run the passes, and yield whenever `best` may have become smaller."""
        if not self._keep_if_it_fails(self.best):
            return
        yield
        yield from self._drop_the_end()
        self._drop_the_start()
        yield
        yield from self._drop_the_middle()

    def verified(self, smallest: bool = False) -> Verified:
        """Return the best region. For the `smallest`, drop the outputs that do no harm."""
        region, wrong = Region(self.whole, self.best), self.wrong
        if smallest:
            needed = earliest_enough(
                list(wrong), lambda some: self._harms(region, {i: self.wrong[i] for i in some})
            )
            wrong = {i: wrong[i] for i in needed}
        eager = region.program.eager()
        port = next((i for i in sorted(wrong) if not close(wrong[i], eager[i])), min(wrong))
        positions = {unit: i for i, unit in enumerate(self.whole.units)}
        units = [positions[unit] for unit in self.best]
        arguments = list(region.program.arguments.values()) if smallest else None
        call = compiled_calls(self.symptom.graph).index(self.call)
        return Verified(call, units, wrong, port, arguments)

    def _keep_if_it_fails(self, units: list[Unit]) -> bool:
        key = frozenset(units)
        if key not in self._tried:
            region = Region(self.whole, units)
            try:
                wrong = _differences(region.program) if units else {}
                self._tried[key] = bool(wrong) and self._harms(region, wrong)
            except ValueError:  # a wrong shape may not fit, and so fails in another way
                self._tried[key] = False
            if self._tried[key]:
                self.best, self.wrong = units, wrong
        return self._tried[key]

    def _harms(self, region: Region, wrong: Wrong) -> bool:
        return self.symptom.fails(region.spliced(self.symptom.graph, self.call, wrong))

    def _drop_the_end(self) -> Iterator[None]:
        """Stop at the first place by which the harm is done. Only the cut makes new kernels."""
        too_few = 0
        while len(self.best) - too_few > 1:
            middle = (too_few + len(self.best)) // 2
            if self._keep_if_it_fails(self.best[:middle]):
                yield
            else:
                too_few = middle

    def _drop_the_start(self) -> None:
        units = self.best
        shortest_prefix(len(units), lambda n: self._keep_if_it_fails(units[-n:]))

    def _drop_the_middle(self) -> Iterator[None]:
        size = len(self.best)
        while size > 1:
            size, start = (size + 1) // 2, 0
            while start < len(self.best):
                if self._keep_if_it_fails(self.best[:start] + self.best[start + size :]):
                    yield
                else:
                    start += size

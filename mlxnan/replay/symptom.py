"""The test of whether a replay still fails, which the searches take as a parameter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import compress

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import compare, masks
from mlxnan.checks.masks import Mask
from mlxnan.graph.nodes import Graph, Var
from mlxnan.replay.interpreter import Hook, replay, unchanged

Results = dict[Var, mx.array]


@dataclass(frozen=True, eq=False)
class FailureTest(ABC):
    """A graph, and a way to tell from its results that it fails. It must pickle."""

    graph: Graph
    alarming: dict[Var, Mask]  # the elements that were wrong in the real run

    @abstractmethod
    def persists(self, results: Results) -> bool:
        """Return whether an alarming element is still wrong. A shrink must keep this true."""

    @abstractmethod
    def fails_anywhere(self, results: Results) -> bool:
        """Return whether any element is wrong, old or new. A fix must make this false."""

    def run(self, graph: Graph | None = None, hook: Hook = unchanged) -> Results:
        """Return the alarming results, from a lazy replay of the graph or of an edited copy."""
        arrays = replay(graph or self.graph, self.alarming, hook)
        return dict(zip(self.alarming, arrays, strict=True))

    def fails(self, graph: Graph | None = None, hook: Hook = unchanged) -> bool:
        """Return whether the failure persists in such a replay."""
        return self.persists(self.run(graph, hook))


@dataclass(frozen=True, eq=False)
class Symptom(FailureTest):
    """The test for NaN and Inf. One in `before` that raised no alarm, such as a mask, may stay."""

    before: Results = field(default_factory=dict)

    def persists(self, results: Results, same_value: bool = False) -> bool:
        """With `same_value`, an Inf where `before` has a NaN does not count."""
        for var, array in results.items():
            if var in self.alarming and array.shape == self.alarming[var].shape:
                bad = compare.equal(array, self.before[var]) if same_value else masks.bad(array)
                if (bad & self.alarming[var]).any():
                    return True
        return False

    def fails_anywhere(self, results: Results) -> bool:
        return any(mask.any() for _, mask in self.wrong(results))

    def wrong(self, results: Results) -> Iterator[tuple[Var, Mask]]:
        """Yield each result that is not finite, with its elements that were not harmless before."""
        flags = checks.nonfinite(list(results.values()))
        for var, x in compress(results.items(), flags):
            before = self.before.get(var, mx.array(0))
            yield var, newly_bad(x, before, self.alarming.get(var, False))


def newly_bad(
    now: mx.array,
    before: mx.array,
    alarming: Mask | bool,
    moved: Callable[[Mask], Mask] = lambda mask: mask,
) -> Mask:
    """Return the bad elements but for the harmless ones, which may have `moved` since `before`."""
    harmless = masks.bad(before) & ~mx.array(alarming)
    return masks.bad(now) & ~harmless & ~moved(harmless)

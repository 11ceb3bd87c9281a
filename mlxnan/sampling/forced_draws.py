"""An evaluation in which the elements of some draws can be set, as one long row."""

from collections.abc import Callable
from copy import copy
from functools import cached_property

import numpy as np

from mlxnan.containment import suppressed
from mlxnan.graph.nodes import Graph, Node
from mlxnan.graph.walk import Visit
from mlxnan.replay.interpreter import replay
from mlxnan.replay.rewrite import per_visit, run_by
from mlxnan.sampling import draws
from mlxnan.sampling.oracle import Oracle
from mlxnan.sampling.overrides import DRAWN, DrawOverride
from mlxnan.sampling.quantiles import Extreme

Probability = np.ndarray | float  # a tail probability for each element, or one for all


class ForcedDraws:
    """The chosen draws of a graph. Those with the same key share their noise and their elements."""

    def __init__(self, oracle: Oracle, is_chosen: Callable[[Visit], bool]) -> None:
        overrides: list[DrawOverride] = []

        def edit(visit: Visit) -> Node:
            if not draws.is_draw(visit.node) or not is_chosen(visit):
                return visit.node
            overrides.append(DrawOverride(visit))
            return run_by(visit.node, overrides[-1])

        self.oracle, self.graph = oracle, per_visit(oracle.graph, edit)
        replay(self.graph, [])
        self.starts: dict[DrawOverride, int] = {}
        self.keys: dict[DrawOverride, np.ndarray] = {}
        self.size = 0
        self._lay_out([each for each in overrides if each.key is not None and each.size])

    @cached_property
    def _above(self) -> np.ndarray:
        """The side from which each element nears an extreme that has two."""
        return np.random.default_rng(0).integers(2, size=self.size, dtype=bool)

    def _lay_out(self, overrides: list[DrawOverride]) -> None:
        known: dict[object, int] = {}
        for override in overrides:
            assert override.key is not None
            with suppressed(ValueError, RuntimeError):
                self.keys[override] = np.array(override.key.tolist(), np.uint32)
            if override not in self.keys:  # it is inside `vmap`, and no result depends on it
                continue
            noise = override.op, override.shape, self.keys[override].tobytes()
            if noise not in known:
                known[noise] = self.size
                self.size += override.size
            self.starts[override] = known[noise]

    @property
    def first(self) -> DrawOverride:
        """The first draw, which stands for all runs of its line."""
        return next(iter(self.starts))

    def on(self, graph: Graph) -> "ForcedDraws":
        """Return the same overrides in an edited copy of the graph."""
        other = copy(self)
        other.graph = graph
        return other

    def set(
        self, indices: np.ndarray | None = None, seed: int | None = None, order: str = ""
    ) -> None:
        """Give each element a quantile index, and the draws another seed. None leaves them."""
        for override, start in self.starts.items():
            override.seed, override.order = seed, order
            override.indices = None if indices is None else indices[start : start + override.size]

    def force(self, extreme: Extreme, elements: np.ndarray, probability: Probability) -> None:
        """Put some elements at a tail probability, and leave the others as they were drawn."""
        indices = np.full(self.size, DRAWN, np.int32)
        indices[elements] = self.indices(extreme, elements, probability)
        self.set(indices, order=extreme.order)

    def indices(
        self, extreme: Extreme, elements: np.ndarray, probability: Probability
    ) -> np.ndarray:
        """Return the quantile indices that put some elements at a tail probability."""
        return extreme.rungs(np.asarray(probability), self._above[elements])

    def fails(self) -> bool:
        """Return whether the step fails with the draws as they are set."""
        return self.oracle.fails(self.graph)

    def fails_with(self, extreme: Extreme, elements: np.ndarray, probability: float) -> bool:
        """Force some elements, and return whether the step fails."""
        self.force(extreme, elements, probability)
        return self.fails()

    def failing_seeds(self, seeds: range) -> list[int]:
        """Return the seeds with which the step fails, when the draws take other keys."""

        def fails(seed: int) -> bool:
            self.set(seed=seed)
            return self.fails()

        return list(filter(fails, seeds))

    def locate(self, element: int) -> tuple[DrawOverride, tuple[int, ...]]:
        """Return the draw that holds an element of the row, and its index there."""
        override = next(o for o, at in self.starts.items() if at <= element < at + o.size)
        index = np.unravel_index(element - self.starts[override], override.shape)
        return override, tuple(map(int, index))

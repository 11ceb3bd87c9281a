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


class ForcedDraws:
    """Draws that have the same key give the same noise, and so share their elements."""

    def __init__(self, oracle: Oracle, is_chosen: Callable[[Visit], bool]) -> None:
        dials: list[DrawOverride] = []

        def edit(visit: Visit) -> Node:
            if not draws.is_draw(visit.node) or not is_chosen(visit):
                return visit.node
            dials.append(DrawOverride(visit))
            return run_by(visit.node, dials[-1])

        self.oracle, self.graph = oracle, per_visit(oracle.graph, edit)
        replay(self.graph, [])
        self.starts: dict[DrawOverride, int] = {}
        self.keys: dict[DrawOverride, np.ndarray] = {}
        self.size = 0
        self._lay_out([dial for dial in dials if dial.key is not None and dial.size])

    @cached_property
    def _above(self) -> np.ndarray:
        """The side from which each element nears a pole that has two."""
        return np.random.default_rng(0).integers(2, size=self.size, dtype=bool)

    def _lay_out(self, dials: list[DrawOverride]) -> None:
        known: dict[object, int] = {}
        for dial in dials:
            assert dial.key is not None
            with suppressed(ValueError, RuntimeError):
                self.keys[dial] = np.array(dial.key.tolist(), np.uint32)
            if dial not in self.keys:  # it is inside `vmap`, and no result depends on it
                continue
            noise = dial.op, dial.shape, self.keys[dial].tobytes()
            if noise not in known:
                known[noise] = self.size
                self.size += dial.size
            self.starts[dial] = known[noise]

    @property
    def first(self) -> DrawOverride:
        """It stands for all runs of its line."""
        return next(iter(self.starts))

    def on(self, graph: Graph) -> "ForcedDraws":
        """The same dials in an edited copy of this bench's graph."""
        other = copy(self)
        other.graph = graph
        return other

    def set(
        self, rungs: np.ndarray | None = None, seed: int | None = None, order: str = ""
    ) -> None:
        for dial, start in self.starts.items():
            dial.seed, dial.order = seed, order
            dial.rungs = None if rungs is None else rungs[start : start + dial.size]

    def force(self, pole: Extreme, elements: np.ndarray, depths: np.ndarray | float) -> None:
        """Some elements at their depths, and the others as the program drew them."""
        rungs = np.full(self.size, DRAWN, np.int32)
        rungs[elements] = self.rungs(pole, elements, depths)
        self.set(rungs, order=pole.order)

    def rungs(self, pole: Extreme, elements: np.ndarray, depths: np.ndarray | float) -> np.ndarray:
        return pole.rungs(np.asarray(depths), self._above[elements])

    def fails(self) -> bool:
        return self.oracle.fails(self.graph)

    def fails_with(self, pole: Extreme, elements: np.ndarray, depth: float) -> bool:
        self.force(pole, elements, depth)
        return self.fails()

    def failing_seeds(self, seeds: range) -> list[int]:
        """Those with which the step fails, when the draws take other keys."""

        def fails(seed: int) -> bool:
            self.set(seed=seed)
            return self.fails()

        return list(filter(fails, seeds))

    def locate(self, element: int) -> tuple[DrawOverride, tuple[int, ...]]:
        dial = next(d for d, start in self.starts.items() if start <= element < start + d.size)
        index = np.unravel_index(element - self.starts[dial], dial.shape)
        return dial, tuple(map(int, index))

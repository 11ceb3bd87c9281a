"""An evaluation whose draws can be set element by element, and the test of whether it fails."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from itertools import compress

import mlx.core as mx
import numpy as np

from mlxnan import checks
from mlxnan.checks import compare, masks
from mlxnan.checks.blocks import unravel
from mlxnan.checks.masks import Mask
from mlxnan.containment import suppressed
from mlxnan.core import progress
from mlxnan.graph import devices
from mlxnan.graph.nodes import Evaluation, Graph, Node, Var
from mlxnan.graph.walk import Visit, walk
from mlxnan.origin import rules, search
from mlxnan.origin.births import BirthAnalysis, may_write_inf
from mlxnan.origin.search import CausalPath
from mlxnan.replay import limits
from mlxnan.replay.interpreter import replay
from mlxnan.replay.rewrite import per_visit, run_by
from mlxnan.replay.symptom import Symptom
from mlxnan.sampling import draws
from mlxnan.sampling.overrides import DRAWN, DrawOverride
from mlxnan.sampling.quantiles import Extreme
from mlxnan.silent.inspection import BadIndex, Swallow, first_fault

Diagnosis = tuple[BirthAnalysis, CausalPath] | None
Indices = np.ndarray | None  # a quantile index for each element
Probability = np.ndarray | float  # a tail probability for each element, or one for all


class Oracle:
    """Applies the alarm rules to copies of `graph`, the evaluation's or one that starts earlier."""

    def __init__(self, evaluation: Evaluation, graph: Graph, alarming: dict[Var, Mask]) -> None:
        self.graph, self.has_failed = graph, False
        self.results = {v.var: v.held.array for v in evaluation.values if v.is_result}
        self._symptom = Symptom(graph, alarming, self.results)
        nodes = list(walk(graph.nodes))
        inputs = [held.array for held in graph.inputs.values()]
        bad_inputs = list(compress(inputs, checks.nonfinite(inputs)))
        self._has_allow, self._is_strict = any(node.site.allowed for node in nodes), False
        self._may_allow_nan = self._has_allow or any(checks.statistics(x).nan for x in bad_inputs)
        self._may_allow_inf = bool(bad_inputs) or any(map(may_write_inf, nodes))

    def add_silent_faults(self) -> None:
        """Count silent faults as failures, unless the unchanged graph already has one."""
        self._is_strict = True
        self._is_strict = self.silent_fault(self.graph) is None

    def silent_fault(self, graph: Graph) -> BadIndex | Swallow | None:
        """Return the graph's first silent fault, if those count."""
        fault = first_fault(graph, list(self.results)) if self._is_strict else None
        return None if self._has_allow and isinstance(fault, Swallow) else fault

    def run(self, graph: Graph) -> dict[Var, mx.array]:
        """Return the evaluated results of a graph."""
        progress.replaying()
        limits.room_for_an_experiment().require(sum(x.nbytes for x in self.results.values()))
        arrays = replay(graph, self.results)
        devices.evaluate(arrays)
        return dict(zip(self.results, arrays, strict=True))

    def fails(self, graph: Graph) -> bool:
        """Return whether a graph would raise an alarm."""
        fails = self._alarms(graph) or self.silent_fault(graph) is not None
        self.has_failed |= fails
        return fails

    def _alarms(self, graph: Graph) -> bool:
        results = self.run(graph)
        bad = dict(compress(results.items(), checks.nonfinite(list(results.values()))))
        verdicts = [self._quick_verdict(var, array) for var, array in bad.items()]
        if True in verdicts or None not in verdicts:
            return True in verdicts
        return bool(rules.judge(BirthAnalysis(graph, list(bad))).both)

    def _quick_verdict(self, var: Var, array: mx.array) -> bool | None:
        """Return whether a non-finite result alarms, or None if only the rules can tell."""
        if self._symptom.persists({var: array}, same_value=True):
            return True
        if not self._may_allow_nan and (masks.nan(array).any() or not self._may_allow_inf):
            return True
        is_new = masks.bad(array) & ~compare.equal(array, self.results[var])
        return None if is_new.any() else False

    def diagnose(self, graph: Graph) -> Diagnosis:
        """Return the origin of a failure, if that is a value which is not finite."""
        fault = None if self._alarms(graph) else self.silent_fault(graph)
        wanted = list(self.results)
        if isinstance(fault, Swallow):
            if any(visit.node.op == "vmap" for visit in fault.operand.visit.ancestry()):
                return None  # what it maps over cannot be read out
            wanted = [fault.operand.var]
        analysis = BirthAnalysis(graph, wanted)
        target = rules.judge(analysis).both
        causal_path = search.find(analysis, target) if target else None
        return (analysis, causal_path) if causal_path else None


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

    def set(self, indices: Indices = None, seed: int | None = None, order: str = "") -> None:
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
        return extreme.indices(np.asarray(probability), self._above[elements])

    def fails(self) -> bool:
        """Return whether the step fails with the draws as they are set."""
        return self.oracle.fails(self.graph)

    def fails_at(self, indices: Indices, seed: int | None = None, order: str = "") -> bool:
        """Set the draws as `set` does, and return whether the step fails."""
        self.set(indices, seed, order)
        return self.fails()

    def fails_with(self, extreme: Extreme, elements: np.ndarray, probability: Probability) -> bool:
        """Force some elements, and return whether the step fails."""
        self.force(extreme, elements, probability)
        return self.fails()

    def failing_seeds(self, seeds: range) -> list[int]:
        """Return the seeds with which the step fails, when the draws take other keys."""
        return [seed for seed in seeds if self.fails_at(None, seed)]

    def locate(self, element: int) -> tuple[DrawOverride, tuple[int, ...]]:
        """Return the draw that holds an element, and its index there."""
        override = next(o for o, at in self.starts.items() if at <= element < at + o.size)
        return override, unravel(element - self.starts[override], override.shape)

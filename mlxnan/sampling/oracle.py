"""Tells whether a changed copy of an evaluation would raise an alarm, mostly with no diagnosis."""

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import compare, masks
from mlxnan.checks.masks import Mask
from mlxnan.core import progress
from mlxnan.graph import devices
from mlxnan.graph.nodes import Evaluation, Graph, Var
from mlxnan.graph.walk import walk
from mlxnan.origin import rules, search
from mlxnan.origin.births import BirthAnalysis, may_write_inf
from mlxnan.origin.search import CausalPath
from mlxnan.replay import limits
from mlxnan.replay.interpreter import replay
from mlxnan.replay.symptom import Symptom
from mlxnan.silent.inspection import BadIndex, Swallow, first_fault


class Oracle:
    """Applies the alarm rules to copies of `graph`, the evaluation's or one that starts earlier."""

    def __init__(self, evaluation: Evaluation, graph: Graph, alarming: dict[Var, Mask]) -> None:
        self.graph, self.has_failed = graph, False
        self.results = {v.var: v.held.array for v in evaluation.values if v.is_result}
        self._symptom = Symptom(graph, alarming, self.results)
        nodes = list(walk(graph.nodes))
        has_bad_inputs = any(checks.nonfinite([held.array for held in graph.inputs.values()]))
        self._has_allow, self._is_strict = any(node.site.allowed for node in nodes), False
        self._nan_may_be_allowed = self._has_allow or (
            has_bad_inputs and any(_has_nan(held.array) for held in graph.inputs.values())
        )
        self._inf_may_be_allowed = has_bad_inputs or any(map(may_write_inf, nodes))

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
        flags = checks.nonfinite(list(results.values()))
        bad = {var: x for (var, x), flag in zip(results.items(), flags, strict=True) if flag}
        verdicts = [self._quick_verdict(var, array) for var, array in bad.items()]
        if True in verdicts or None not in verdicts:
            return True in verdicts
        return bool(rules.alarming(BirthAnalysis(graph, list(bad))))

    def _quick_verdict(self, var: Var, array: mx.array) -> bool | None:
        """Return whether a non-finite result alarms, or None if only the rules can tell."""
        if self._symptom.persists({var: array}, same_value=True):
            return True
        if not self._nan_may_be_allowed and (
            masks.nan(array).any() or not self._inf_may_be_allowed
        ):
            return True
        return (
            None if (masks.bad(array) & ~compare.equal(array, self.results[var])).any() else False
        )

    def diagnose(self, graph: Graph) -> tuple[BirthAnalysis, CausalPath] | None:
        """Return the origin of a failure, if that is a value which is not finite."""
        fault = None if self._alarms(graph) else self.silent_fault(graph)
        wanted = list(self.results)
        if isinstance(fault, Swallow):
            if any(visit.node.op == "vmap" for visit in fault.operand.visit.ancestry()):
                return None  # what it maps over cannot be read out
            wanted = [fault.operand.var]
        analysis = BirthAnalysis(graph, wanted)
        target = rules.alarming(analysis)
        causal_path = search.find(analysis, target) if target else None
        return (analysis, causal_path) if causal_path else None


def _has_nan(array: mx.array) -> bool:
    return masks.is_float(array) and checks.statistics(array).nan > 0

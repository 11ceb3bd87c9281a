"""Spares a healthy loop the replay of its whole graph for an Inf that it writes near the end.

A sampler that filters its logits leaves -inf in a result at every token. Once that has been
seen, the next ones keep the arrays that go into their last few nodes. If those are finite, a
replay of just these nodes accounts for the -inf.
"""

from collections.abc import Mapping

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.containment import contained
from mlxnan.diagnose import detect
from mlxnan.graph.dag import Dag
from mlxnan.graph.nodes import Evaluation, Graph, Input, Value, Var
from mlxnan.graph.provenance import BirthKind
from mlxnan.graph.walk import reads, writes

_SHORTEST, _LONGEST = 16, 256  # nodes
_PATIENCE = 64  # evaluations without an Inf, after which nothing is kept


class MaskFastPath:
    def __init__(self) -> None:
        self._length = _SHORTEST
        self._windows_left = 0

    @property
    def is_wanted(self) -> bool:
        return self._windows_left > 0 and self._length <= _LONGEST

    def cut(self, graph: Graph, known: Mapping[Var, mx.array]) -> Graph | None:
        """Before the graph runs: its last nodes, starting from the program's own arrays."""
        if not self.is_wanted or len(graph.nodes) < 2 * self._length:
            return None
        nodes = graph.nodes[-self._length :]
        made = {var for node in nodes for var in writes(node)}
        taken = [var for node in nodes for var in reads(node) if var not in made]
        if not all(var in known for var in taken):
            return None
        return Graph({v: graph.inputs.get(v) or Input(known[v], "earlier") for v in taken}, nodes)

    def explains(self, evaluation: Evaluation) -> bool:
        """Are all its bad values Infs that its last nodes wrote? They are then marked as such."""
        ending, evaluation.ending = evaluation.ending, None
        if ending is None:
            return False
        self._windows_left -= 1
        with contained("replaying the end of an evaluation"):
            bad = detect.bad_values(evaluation)
            if not bad:
                return True
            if any(checks.statistics(value.held.array).nan for value in bad):
                return False
            if not _holds_the_start(ending, evaluation.graph, bad):
                self._length *= 2
                return False
            detect.detect(Evaluation(ending, bad), "")
            return all(map(_is_written, bad))
        return False

    def note(self, evaluation: Evaluation) -> None:
        """After the evaluation has been examined."""
        provenance = (part for value in evaluation.values for part in value.held.provenance)
        if len(evaluation.graph.nodes) >= 2 * _SHORTEST and any(
            m.kind is BirthKind.WRITTEN for m in provenance
        ):
            self._windows_left = _PATIENCE


def _holds_the_start(ending: Graph, whole: Graph, bad: list[Value]) -> bool:
    made = {var for node in ending.nodes for var in node.outputs}
    if not all(value.var in made for value in bad):
        return False
    arrays = [held.array for var, held in ending.inputs.items() if var not in whole.inputs]
    dag = Dag(arrays)  # an op may have read only the shape of one
    return all(map(dag.is_evaluated, range(len(arrays)))) and not any(checks.nonfinite(arrays))


def _is_written(value: Value) -> bool:
    written = [
        part.mask
        for part in value.held.provenance
        if part.kind in (BirthKind.WRITTEN, BirthKind.ALLOWED)
    ]
    return sum(map(masks.count, written)) == masks.count(masks.bad(value.held.array))

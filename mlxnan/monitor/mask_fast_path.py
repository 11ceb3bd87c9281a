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
from mlxnan.graph.nodes import BirthKind, Evaluation, Graph, Input, Value, Var
from mlxnan.graph.walk import reads, writes

_SHORTEST, _LONGEST = 16, 256  # nodes
_MOST_EVALUATIONS = 64  # without an Inf, after which nothing is kept


class MaskFastPath:
    """Keeps the last nodes of each evaluation while a loop writes Infs, and replays only those."""

    def __init__(self) -> None:
        self._length = _SHORTEST
        self._evaluations_left = 0

    @property
    def is_wanted(self) -> bool:
        """Whether a recent evaluation wrote an Inf near its end."""
        return self._evaluations_left > 0 and self._length <= _LONGEST

    def cut(self, graph: Graph, known: Mapping[Var, mx.array]) -> Graph | None:
        """Return the last nodes of a graph that has yet to run, on the program's own arrays."""
        if not self.is_wanted or len(graph.nodes) < 2 * self._length:
            return None
        nodes = graph.nodes[-self._length :]
        made = {var for node in nodes for var in writes(node)}
        taken = [var for node in nodes for var in reads(node) if var not in made]
        if not all(var in known for var in taken):
            return None
        return Graph({v: graph.inputs.get(v) or Input(known[v], "earlier") for v in taken}, nodes)

    def explains(self, evaluation: Evaluation) -> bool:
        """Return whether its last nodes wrote all its bad values, and give them provenance."""
        last_ops, evaluation.last_ops = evaluation.last_ops, None
        if last_ops is None:
            return False
        self._evaluations_left -= 1
        with contained("replaying the end of an evaluation"):
            bad = evaluation.bad_values()
            if not bad:
                return True
            if checks.any_nan([value.held.array for value in bad]):
                return False
            if not _starts_finite(last_ops, evaluation.graph, bad):
                self._length *= 2
                return False
            detect.detect(Evaluation(last_ops, bad), "")
            return all(map(_is_written, bad))
        return False

    def note(self, evaluation: Evaluation) -> None:
        """Switch on if an evaluation that was checked holds a written Inf."""
        provenance = (part for value in evaluation.values for part in value.held.provenance)
        is_long = len(evaluation.graph.nodes) >= 2 * _SHORTEST
        if is_long and any(part.kind is BirthKind.WRITTEN for part in provenance):
            self._evaluations_left = _MOST_EVALUATIONS


def _starts_finite(last_ops: Graph, whole: Graph, bad: list[Value]) -> bool:
    """Return whether the last nodes make all the bad values, from finite computed arrays."""
    made = {var for node in last_ops.nodes for var in node.outputs}
    if not all(value.var in made for value in bad):
        return False
    arrays = [given.array for var, given in last_ops.inputs.items() if var not in whole.inputs]
    dag = Dag(arrays)  # an op may have read only the shape of one
    return all(map(dag.is_evaluated, range(len(arrays)))) and not any(checks.nonfinite(arrays))


def _is_written(value: Value) -> bool:
    kinds = BirthKind.WRITTEN, BirthKind.ALLOWED
    written = [part.mask for part in value.held.provenance if part.kind in kinds]
    return sum(map(masks.count, written)) == masks.count(masks.bad(value.held.array))

"""Detects the faults that leave every result finite. The thread must be paused."""

import time
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace

import mlx.core as mx

from mlxnan import checks
from mlxnan.containment import contained
from mlxnan.core import progress
from mlxnan.diagnose import bad_index
from mlxnan.diagnose.fault import Fault, unseen_in
from mlxnan.diagnose.swallowed import SwallowSearch, unless_masked_later, up_to
from mlxnan.graph.devices import device_for
from mlxnan.graph.nodes import Evaluation, Graph, Use, Var
from mlxnan.replay.edits import source_key
from mlxnan.report import wording
from mlxnan.report.words import at
from mlxnan.silent.discards import Start
from mlxnan.silent.inspection import BadIndex, Inspection, Swallow

_STAGE = "the check for silent faults"
_ALWAYS_LOOKED_AT, _LONGEST_GAP = 8, 64


class HarmlessInfs:
    """Spaces out the replays for a line whose Inf proves harmless again and again, as a mask's."""

    def __init__(self) -> None:
        self._times: Counter[Hashable] = Counter()

    def is_due(self, swallow: Swallow) -> bool:
        """Count an occurrence, and return whether to look into it. A NaN is always looked into."""
        operand = swallow.operand
        if swallow.bad.kind not in ("overflow", "tested") or checks.statistics(operand.array).nan:
            return True
        self._times[key := (source_key(operand.visit), operand.visit.site.module)] += 1
        times = self._times[key]
        return times <= _ALWAYS_LOOKED_AT or times.bit_count() == 1 or not times % _LONGEST_GAP

    def forget(self, swallow: Swallow) -> None:
        """Look into each further Inf of a line, for one was no mask."""
        visit = swallow.operand.visit
        del self._times[source_key(visit), visit.site.module]


def inspect(
    graph: Graph,
    wanted: list[Var],
    known: Mapping[Var, mx.array] | None = None,
    only_indices: bool = False,
) -> Inspection | None:
    """Check a graph before it is evaluated. With a `bad_index`, evaluating it may crash."""
    with contained(_STAGE):
        return Inspection(graph, wanted, known, only_indices)
    return None


def inspection_of(evaluation: Evaluation) -> Inspection | None:
    """Return the check that was begun before the evaluation ran, if one was."""
    return evaluation.inspection if isinstance(evaluation.inspection, Inspection) else None


def detect_silent(
    inspection: Inspection | None,
    when: str,
    use: Use = Use.SAVE,
    harmless: HarmlessInfs | None = None,
) -> Fault | None:
    """Return the fault of an index out of range or, once the graph has run, of a swallowed value.

    A fault with a `suspicion` raises no alarm yet.
    """
    if inspection is None or (inspection.bad_index is None and inspection.is_over):
        return None
    fault, started = None, time.monotonic()
    with contained(_STAGE), progress.tracking():
        if found := inspection.bad_index or inspection.late_bad_index():
            fault = _of_bad_index(inspection, found, when, use)
        else:
            fault = _of_swallows(inspection, when, use, harmless or HarmlessInfs())
    return fault and replace(fault, started=started)


def _of_bad_index(inspection: Inspection, found: BadIndex, when: str, use: Use) -> Fault:
    """Return the fault of the index, or that of the NaN which it was cast from."""
    graph = inspection.graph
    fault = replace(bad_index.describe(graph, found, when), unseen=unseen_in(graph))
    if (indices := found.variables.get(found.limit.path)) is None:
        return fault
    with contained(_STAGE):
        earlier, var = up_to(graph, found.visit, indices)
        if cause := _of_swallows(Inspection(earlier, [var]), when, Use.SAVE, HarmlessInfs()):
            assert fault.silent is not None
            symptom = wording.headline_of_silent_op(fault.silent, fault.place)
            note = f"It leads to {symptom}{at(fault.silent.frame)}."
            return replace(cause, notes=(*cause.notes, note), suspicion=None)
    if use is Use.EVALUATE and found.is_a_marker:
        return unless_masked_later(fault, inspection.spoiled([Start(found.visit)]))
    return fault


def _of_swallows(
    inspection: Inspection, when: str, use: Use, harmless: HarmlessInfs
) -> Fault | None:
    """Return the first sure fault, or else the first suspect one."""
    suspect = None
    swallows = list(filter(harmless.is_due, inspection.swallows()))
    tainting = [swallow.start() for swallow in swallows if swallow.taints]
    reach = len(tainting) < 2 or bool(inspection.spoiled(tainting))
    for swallow in (swallow for swallow in swallows if reach or not swallow.taints):
        with device_for(inspection.graph):
            if (fault := SwallowSearch(inspection, swallow, when, use).run()) is None:
                continue
        harmless.forget(swallow)
        if fault.suspicion is None:
            return fault
        suspect = suspect or fault
    return suspect

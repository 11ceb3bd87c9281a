"""Measures healthy evaluations, each by one replay: what `explain` and `--headroom` share."""

import math
from collections.abc import Iterator

from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.containment import contained, suppressed
from mlxnan.core.budget import OutOfTime
from mlxnan.core.source import Frame
from mlxnan.diagnose import preparation
from mlxnan.diagnose.fault import unseen_in
from mlxnan.graph import ops
from mlxnan.graph.nodes import Evaluation, Graph, Var
from mlxnan.graph.provenance import BirthKind
from mlxnan.headroom.peaks import PeakReader, Peaks
from mlxnan.origin import description
from mlxnan.origin.births import BirthAnalysis, may_write_inf
from mlxnan.origin.search import BadElement
from mlxnan.replay import limits
from mlxnan.replay.tapped_run import links
from mlxnan.replay.taps import LazyTaps
from mlxnan.report.report import Report
from mlxnan.report.sections.headroom import Headroom
from mlxnan.report.words import location, spelled

# To tell which elements were born where, all arrays must be held at once.
_MOST_BYTES_HELD = 64 << 20
_STAGE = "measuring headroom"


def computes(evaluation: Evaluation) -> bool:
    """Has it run, and was there more to it than reading an array?"""
    return bool(evaluation.values and evaluation.graph.nodes)


class HeadroomMeter:
    def __init__(self) -> None:
        self._peaks = Peaks()
        self._evaluations = self._measured = 0
        self._notes: dict[str, None] = {}
        self._looked_into: set[object] = set()

    def skip(self) -> None:
        self._evaluations += 1

    def measure(self, evaluation: Evaluation) -> None:
        """The thread must be paused."""
        self._evaluations += 1
        wanted = list(dict.fromkeys(value.var for value in evaluation.values))
        expected = limits.TooLarge, OutOfTime
        # A call that could not be seen into often cannot be replayed either.
        guard = suppressed(Exception) if unseen_in(evaluation.graph) else contained(_STAGE)
        with guard, suppressed(*expected) as measuring, limits.bearable_budget(math.inf).enforced():
            limits.check_length(evaluation.graph)
            with preparation.replayable(evaluation.graph):
                survey = self._survey(evaluation.graph, wanted)
                survey.run()
                survey.read_inputs()
                self._measured += 1
                self._notes |= dict.fromkeys(self._harmless_births(survey, wanted))
        if isinstance(measuring.error, OutOfTime):
            self._notes["An evaluation was not measured, for other ranks could not wait."] = None
        elif measuring.error is not None:
            self._notes[f"An evaluation was not measured. {measuring.error}"] = None

    def headroom(self) -> Headroom:
        peaks = self._peaks
        return Headroom(
            tuple(layer for layer in peaks.layers.values() if layer.peaks),
            tuple(peaks.overflows.items()),
            tuple(peaks.inputs.items()),
            tuple(peaks.masks.values()),
            self._measured,
            self._evaluations,
        )

    def added_to(self, healthy: Report) -> Report:
        return healthy.with_section(self.headroom()).with_notes(*self._notes)

    def _survey(self, graph: Graph, wanted: list[Var]) -> PeakReader:
        lazy = LazyTaps(graph, wanted)
        try:
            arrays = dict(enumerate(lazy.arrays))
            return PeakReader(self._peaks, graph, lazy.taps, links(lazy), arrays)
        finally:
            lazy.close()

    def _harmless_births(self, survey: PeakReader, wanted: list[Var]) -> Iterator[str]:
        """A note for each line that made a non-finite value which reached no result."""
        bad = [i for i, reading in survey.readings.items() if not reading.is_finite]
        kinds = {_kind(survey, i) for i in bad}
        if kinds <= self._looked_into:
            return iter(())
        self._looked_into |= kinds
        if survey.bytes > _MOST_BYTES_HELD:
            return _births_from_finite_arrays(survey, bad)
        return _births_by_element(survey.graph, wanted)


def _kind(survey: PeakReader, i: int) -> object:
    """The same for the masks of every step, which need no second look."""
    tap, found = survey.taps[i], survey.readings[i].found
    stack = tap.visit.site.stack if tap.visit else ()
    return stack, tap.backward, bool(found.nan), bool(found.posinf), bool(found.neginf)


def _births_by_element(graph: Graph, wanted: list[Var]) -> Iterator[str]:
    analysis = BirthAnalysis(graph, wanted)
    for birth in analysis.of_kind(BirthKind.FAULT):
        if birth.story is None:
            place = description.describe_place(
                analysis, BadElement(birth, masks.first(birth.mask, 1)[1]), False
            )
            if place.frame is not None:
                backward = place.phase == "backward"
                yield _note(place.op, place.frame, place.value, place.dtype, backward)


def _births_from_finite_arrays(survey: PeakReader, bad: list[int]) -> Iterator[str]:
    for i in bad:
        tap, found = survey.taps[i], survey.readings[i].found
        if tap.visit is None or not tap.is_computed:
            continue
        node, site = tap.visit.node, tap.visit.site
        meant = site.allowed or (may_write_inf(node) and not tap.derivative and not found.nan)
        if site.frame and not meant and all(operand.is_finite for operand in survey.operands(i)):
            value = "nan" if found.nan else "+inf" if found.posinf else "-inf"
            frame, dtype = site.frame, dtype_name(tap.var.dtype)
            yield _note(ops.display_name(node), frame, value, dtype, tap.backward)


def _note(op: str, frame: Frame, value: str, dtype: str, backward: bool) -> str:
    return (
        f"{op} at {location(frame)} gives {spelled(value)} in {dtype}"
        f"{' in the backward pass' * backward}, which reaches no result."
    )

"""Measures healthy evaluations, each by one replay: what `explain` and `--headroom` share."""

import math
from collections.abc import Iterator
from dataclasses import replace

from mlxnan.budget import Budget, OutOfTime
from mlxnan.checks.formats import dtype_name
from mlxnan.containment import contained, suppressed
from mlxnan.diagnose import knowledge, limits, masks, telling
from mlxnan.diagnose.births import Analysis, Kind, may_write_inf
from mlxnan.diagnose.magnitudes import Ledger, Survey
from mlxnan.diagnose.observation import links
from mlxnan.diagnose.origin import Culprit
from mlxnan.diagnose.taps import Tapped
from mlxnan.graph.devices import device_for
from mlxnan.graph.nodes import Graph, Var, Window
from mlxnan.inquiry import bare, readying
from mlxnan.record import collectives
from mlxnan.report.data import Frame
from mlxnan.report.headroom import Headroom
from mlxnan.report.whole import Report, noted
from mlxnan.report.words import location, spelled

# To tell which elements were born where, all arrays must be held at once.
_MOST_BYTES_HELD = 64 << 20
_STAGE = "measuring headroom"


def computes(window: Window) -> bool:
    """Has it run, and was there more to it than reading an array?"""
    return bool(window.values and window.graph.nodes)


class Gauge:
    def __init__(self) -> None:
        self._ledger = Ledger()
        self._evaluations = self._measured = 0
        self._notes: dict[str, None] = {}
        self._looked_into: set[object] = set()

    def skip(self) -> None:
        self._evaluations += 1

    def measure(self, window: Window) -> None:
        """The thread must be paused."""
        self._evaluations += 1
        wanted = list(dict.fromkeys(value.var for value in window.values))
        expected = limits.TooLarge, OutOfTime
        # A call that could not be seen into often cannot be replayed either.
        guard = suppressed(Exception) if bare.unseen(window.graph) else contained(_STAGE)
        with guard, suppressed(*expected) as measuring, Budget(math.inf).enforced():
            limits.check_length(window.graph)
            with device_for(window.graph):
                readying.complete(window.graph)
                collectives.fill_in(window.graph)
                survey = self._survey(window.graph, wanted)
                survey.run()
                survey.read_inputs()
                self._measured += 1
                self._notes |= dict.fromkeys(self._harmless_births(survey, wanted))
        if isinstance(measuring.error, OutOfTime):
            self._notes["An evaluation was not measured, for other ranks could not wait."] = None
        elif measuring.error is not None:
            self._notes[f"An evaluation was not measured. {measuring.error}"] = None

    def headroom(self) -> Headroom:
        ledger = self._ledger
        return Headroom(
            tuple(layer for layer in ledger.layers.values() if layer.peaks),
            tuple(ledger.overflows.items()),
            tuple(ledger.inputs.items()),
            tuple(ledger.masks.values()),
            self._measured,
            self._evaluations,
        )

    def added_to(self, healthy: Report) -> Report:
        return noted(replace(healthy, headroom=self.headroom()), *self._notes)

    def _survey(self, graph: Graph, wanted: list[Var]) -> Survey:
        tapped = Tapped(graph, wanted)
        try:
            arrays = dict(enumerate(tapped.arrays))
            return Survey(self._ledger, graph, tapped.signals, links(tapped), arrays)
        finally:
            tapped.close()

    def _harmless_births(self, survey: Survey, wanted: list[Var]) -> Iterator[str]:
        """A note for each line that made a non-finite value which reached no result."""
        bad = [i for i, reading in survey.readings.items() if not reading.is_finite]
        kinds = {_kind(survey, i) for i in bad}
        if kinds <= self._looked_into:
            return iter(())
        self._looked_into |= kinds
        if survey.bytes > _MOST_BYTES_HELD:
            return _births_from_finite_arrays(survey, bad)
        return _births_by_element(survey.graph, wanted)


def _kind(survey: Survey, i: int) -> object:
    """The same for the masks of every step, which need no second look."""
    signal, found = survey.signals[i], survey.readings[i].found
    stack = signal.visit.site.stack if signal.visit else ()
    return stack, signal.backward, bool(found.nan), bool(found.posinf), bool(found.neginf)


def _births_by_element(graph: Graph, wanted: list[Var]) -> Iterator[str]:
    analysis = Analysis(graph, wanted)
    for birth in analysis.of_kind(Kind.FAULT):
        if birth.story is None:
            place = telling.place(analysis, Culprit(birth, masks.first(birth.mask, 1)[1]), False)
            if place.frame is not None:
                backward = place.phase == "backward"
                yield _note(place.op, place.frame, place.value, place.dtype, backward)


def _births_from_finite_arrays(survey: Survey, bad: list[int]) -> Iterator[str]:
    for i in bad:
        signal, found = survey.signals[i], survey.readings[i].found
        if signal.visit is None or not signal.is_computed:
            continue
        node, site = signal.visit.node, signal.visit.site
        meant = site.allowed or (may_write_inf(node) and not signal.derivative and not found.nan)
        if site.frame and not meant and all(operand.is_finite for operand in survey.operands(i)):
            value = "nan" if found.nan else "+inf" if found.posinf else "-inf"
            frame, dtype = site.frame, dtype_name(signal.var.dtype)
            yield _note(knowledge.name(node), frame, value, dtype, signal.backward)


def _note(op: str, frame: Frame, value: str, dtype: str, backward: bool) -> str:
    return (
        f"{op} at {location(frame)} gives {spelled(value)} in {dtype}"
        f"{' in the backward pass' * backward}, which reaches no result."
    )

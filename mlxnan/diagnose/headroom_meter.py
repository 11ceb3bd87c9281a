"""Measures healthy evaluations, each by one replay: what `explain` and `--headroom` share."""

import math
from collections.abc import Iterator
from contextlib import closing

from mlxnan.checks.dtypes import dtype_name
from mlxnan.containment import contained, suppressed
from mlxnan.core.budget import OutOfTime
from mlxnan.core.source import Frame
from mlxnan.diagnose import preparation
from mlxnan.diagnose.fault import unseen_in
from mlxnan.graph import ops
from mlxnan.graph.nodes import BirthKind, Evaluation, Graph, Var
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
    """Return whether an evaluation has run, and did more than read an array."""
    return bool(evaluation.values and evaluation.graph.nodes)


class HeadroomMeter:
    """Gathers the peaks of evaluations, and notes on non-finite values that reach no result."""

    def __init__(self) -> None:
        self._peaks = Peaks()
        self._evaluations = self._measured = 0
        self._notes: dict[str, None] = {}
        self._looked_into: set[object] = set()

    def skip(self) -> None:
        """Count an evaluation without measuring it."""
        self._evaluations += 1

    def measure(self, evaluation: Evaluation) -> None:
        """Replay an evaluation and add its peaks. The thread must be paused."""
        self._evaluations += 1
        wanted = list(dict.fromkeys(value.var for value in evaluation.values))
        expected = limits.TooLarge, OutOfTime
        # A call that could not be seen into often cannot be replayed either.
        guard = suppressed(Exception) if unseen_in(evaluation.graph) else contained(_STAGE)
        with guard, suppressed(*expected) as measuring, limits.bearable_budget(math.inf).enforced():
            limits.check_length(evaluation.graph)
            with preparation.replayable(evaluation.graph):
                reader = self._reader(evaluation.graph, wanted)
                reader.run()
                reader.read_inputs()
                self._measured += 1
                self._notes |= dict.fromkeys(self._harmless_births(reader, wanted))
        if isinstance(measuring.error, OutOfTime):
            self._notes["An evaluation was not measured, for other ranks could not wait."] = None
        elif measuring.error is not None:
            self._notes[f"An evaluation was not measured. {measuring.error}"] = None

    def headroom(self) -> Headroom:
        """Return the report section for all evaluations so far."""
        peaks = self._peaks
        layers = tuple(layer for layer in peaks.layers.values() if layer.peaks)
        overflows, inputs = tuple(peaks.overflows.items()), tuple(peaks.inputs.items())
        masks = tuple(peaks.masks.values())
        return Headroom(layers, overflows, inputs, masks, self._measured, self._evaluations)

    def added_to(self, healthy: Report) -> Report:
        """Return a healthy run's report with that section and the notes."""
        return healthy.with_section(self.headroom()).with_notes(*self._notes)

    def _reader(self, graph: Graph, wanted: list[Var]) -> PeakReader:
        with closing(LazyTaps(graph, wanted)) as lazy:
            arrays = dict(enumerate(lazy.arrays))
            return PeakReader(self._peaks, graph, lazy.taps, links(lazy), arrays)

    def _harmless_births(self, reader: PeakReader, wanted: list[Var]) -> Iterator[str]:
        """Yield a note for each line that made a non-finite value which reached no result."""
        bad = [i for i, reading in reader.readings.items() if not reading.is_finite]
        kinds = {_kind(reader, i) for i in bad}
        if kinds <= self._looked_into:
            return iter(())
        self._looked_into |= kinds
        if reader.bytes > _MOST_BYTES_HELD:
            return _births_from_finite_arrays(reader, bad)
        return _births_by_element(reader.graph, wanted)


def _kind(reader: PeakReader, i: int) -> object:
    """Return a key that is the same for the masks of every step, which need no second look."""
    tap, found = reader.taps[i], reader.readings[i].found
    stack = tap.visit.site.stack if tap.visit else ()
    return stack, tap.backward, bool(found.nan), bool(found.posinf), bool(found.neginf)


def _births_by_element(graph: Graph, wanted: list[Var]) -> Iterator[str]:
    analysis = BirthAnalysis(graph, wanted)
    for birth in analysis.of_kind(BirthKind.FAULT):
        if birth.earlier_origin is None:
            place = description.describe_place(analysis, BadElement.first_of(birth), False)
            if place.frame is not None:
                yield _note(place.op, place.frame, place.value, place.dtype, place.phase)


def _births_from_finite_arrays(reader: PeakReader, bad: list[int]) -> Iterator[str]:
    for i in bad:
        tap, found = reader.taps[i], reader.readings[i].found
        if tap.visit is None or not tap.is_computed:
            continue
        node, site = tap.visit.node, tap.visit.site
        is_harmless = site.allowed or (may_write_inf(node) and not tap.derivative and not found.nan)
        if site.frame and not is_harmless and all(x.is_finite for x in reader.operands(i)):
            value = "nan" if found.nan else "+inf" if found.posinf else "-inf"
            frame, dtype = site.frame, dtype_name(tap.var.dtype)
            yield _note(ops.display_name(node), frame, value, dtype, tap.phase)


def _note(op: str, frame: Frame, value: str, dtype: str, phase: str) -> str:
    where = f"{dtype} in the backward pass" if phase == "backward" else dtype
    return f"{op} at {location(frame)} gives {spelled(value)} in {where}, but no result holds it."

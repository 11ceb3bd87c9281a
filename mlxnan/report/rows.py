"""What a report says, as labelled lines of plain text. The terminal and the page lay them out."""

import itertools
import math
import shlex
from collections.abc import Iterator

from mlxnan.core.source import PathStep, Place
from mlxnan.report import kernel_text
from mlxnan.report.findings import Findings
from mlxnan.report.model import BadResult, Fix, Row
from mlxnan.report.words import counted, location, op_in, spelled

_PATH_STEPS_SHOWN = 4
_LISTED = 3


def finding(place: Place) -> str:
    subject = place.input or place.op
    if place.part != "value":
        subject = f"{place.part} of {subject}"
    size, value = math.prod(place.shape), spelled(place.value)
    verb = "is" if place.count == 1 else "are"
    if place.kind == "index":
        many = f"{place.count:,} of {size:,} indices {verb} out of range, {value} at "
        return f"{place.op}: " + (
            many + str(list(place.index)) if place.shape else f"the index is {value}"
        )
    if not place.shape:
        return f"{subject}: the value is {value}"
    at = f"{'at' if place.count == 1 else 'one at'} {list(place.index)}"
    return f"{subject}: {place.count:,} of {counted(size, 'value')} {verb} {value}, {at}"


def before_fixes(report: Findings) -> Iterator[Row]:
    yield from ((label, [text]) for label, text in _account(report))
    if report.kernel is not None:
        yield from kernel_text.fault_rows(report.kernel)
    for hazard in report.hazards:
        label = "Frozen" if hazard.probability is None else "Tail"
        yield label, [f"{location(hazard.frame)}: {hazard.advice}"]
    for section in report.sections:
        yield from section.rows()


def after_fixes(report: Findings) -> Iterator[Row]:
    if report.unseen:
        yield "Unseen", ["Could not see into " + _listed([location(f) for f in report.unseen])]
    for note in report.notes:
        yield "Note", [note]
    commands = (("mlxnan replay", report.capture), ("python", report.repro))
    if lines := [f"{command} {shlex.quote(path)}" for command, path in commands if path]:
        yield "Next", lines


def _account(report: Findings) -> Iterator[tuple[str, str]]:
    if report.why:
        yield "Why", report.why
    if report.origin is not None and report.origin.operands:
        yield "Inputs", "; ".join(report.origin.operands)
    if report.origin is not None and report.origin.stack and report.origin.stack[-1].in_mlx:
        inner = report.origin.stack[-1]
        code = inner.text().strip()
        yield "In MLX", f"{location(inner)} in {inner.qualified_name}: {code}"
    if report.written is not None:
        frame, name = report.written.frame, report.written.input
        where = f"was written at {location(frame)}" if frame and not name else f"came in {name}"
        yield "Mask", f"The {report.written.value} {where if frame or name else 'came as data'}."
    if report.path:
        yield "Path", _path(report.path)
    if report.results:
        yield "Result", _listed([_result(result) for result in report.results])
    if report.opinions:
        yield "Checked", _opinions(report)
    if report.verdict:
        yield "Compile", report.verdict


def _opinions(report: Findings) -> str:
    text = "; ".join(f"{opinion.how}: {opinion.value}" for opinion in report.opinions)
    if report.smallest_shapes is None:
        return text
    return (
        f"{text}. It still fails at {' and '.join(str(list(s)) for s in report.smallest_shapes)}."
    )


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more


def _result(result: BadResult) -> str:
    counts = [f"{n:,} {kind}" for n, kind in ((result.nan, "NaN"), (result.inf, "Inf")) if n]
    return f"{result.name} ({', '.join(counts)})"


def _path(path: tuple[PathStep, ...]) -> str:
    """The first few steps and those where the value changes, with the rest counted."""
    shown = [i < _PATH_STEPS_SHOWN or step.value is not None for i, step in enumerate(path)]
    parts: list[str] = []
    for show_all, group in itertools.groupby(zip(shown, path, strict=True), lambda pair: pair[0]):
        steps = [step for _, step in group]
        parts += map(_step, steps) if show_all or len(steps) == 1 else [f"{len(steps):,} more ops"]
    return " > ".join([*parts, "the result"])


def _step(step: PathStep) -> str:
    op = step.op if step.in_rule else op_in(step.phase, step.op)
    if step.value is None:
        return op
    return " ".join(filter(None, (step.module, op, f"({spelled(step.value)})")))


def outcome(fix: Fix) -> str:
    if not fix.finite:
        return "still not finite"
    finite = "finite" if fix.value is None else f"finite ({fix.value:.4g})"
    if fix.moved is None:
        return f"{finite}, nothing to compare"
    if fix.moved == 0:
        return f"{finite}, equal to {fix.reference}"
    distance = f"{fix.moved * 100:.2g}%" if fix.moved < 0.995 else f"{fix.moved:.2g}x"
    return f"{finite}, {'<0.001%' if fix.moved < 1e-5 else distance} from {fix.reference}"

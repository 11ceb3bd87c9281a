"""What a report says, as labelled lines of plain text. The terminal and the page lay them out."""

import itertools
import math
import re
import shlex
from collections.abc import Iterator, Sequence

from mlxnan.core.source import Frame, PathStep, Place
from mlxnan.report.findings import Findings
from mlxnan.report.model import BadResult, Fix, KernelFault, Row
from mlxnan.report.words import at, counted, few, kernel_name, listed, location, op_in, spelled

_PATH_STEPS_SHOWN = 4
_FIXES_SHOWN = 3
_CLOSE = 0.05  # a fix that moves the values by more has changed the answer
_LINES_SHOWN = 6
_STATEMENTS_SHOWN = 10
_FLAWS = {
    "departs": "not the true value",
    "changes-healthy": "healthy values change",
    "returns": "the fault is back within a few steps",
    "unmasks": "masked entries count",
    "bad-data": "a bad value is only overwritten",
    "arbitrary": "the result rests on a made-up number",
}


def finding(place: Place) -> str:
    """Return what an op gave, such as "log: 1 of 6 values is NaN, at [1, 1]"."""
    subject = place.input or place.op
    if place.part != "value":
        subject = f"{place.part} of {subject}"
    size, value = math.prod(place.shape), spelled(place.value)
    verb, index = "is" if place.count == 1 else "are", list(place.index)
    if place.kind == "wrong" and not place.value:
        return subject
    if place.kind == "wrong" and place.shape:
        return f"{subject}: {place.count:,} of {counted(size, 'value')} {verb} wrong"
    if place.kind == "index":
        many = f"{place.count:,} of {size:,} indices {verb} out of range, {value} at {index}"
        return f"{place.op}: {many if place.shape else f'the index is {value}'}"
    if not place.shape:
        return f"{subject}: the value is {value}"
    at = f"{'at' if place.count == 1 else 'one at'} {index}"
    return f"{subject}: {place.count:,} of {counted(size, 'value')} {verb} {value}, {at}"


def finding_in(report: Findings, place: Place) -> str:
    """Return the `finding` at a report's origin, or else how it differs from a reference."""
    return report.comparison.mistakes[0].finding() if report.comparison else finding(place)


def before_fixes(report: Findings, verbose: bool = True) -> Iterator[Row]:
    """Yield the rows about the fault: all, or those that change what the reader does next."""
    if (divergence := report.divergence) is not None:  # the root cause comes first
        yield from divergence.rows() if verbose else divergence.short_rows()
    for label, text, matters in _account(report):
        if verbose or matters:
            yield label, [text]
    if report.kernel is not None:
        yield from _kernel_rows(report.kernel, verbose)
    for hazard in report.hazards:
        label = "Frozen" if hazard.probability is None else "Tail"
        yield label, [f"{location(hazard.frame)}: {hazard.advice}"]
    of_the_end = report.history, report.terms
    for section in report.sections:
        if divergence is None or section not in (divergence, *(() if verbose else of_the_end)):
            yield from section.rows() if verbose else section.short_rows()


def after_fixes(report: Findings) -> Iterator[Row]:
    """Yield the caveats, and the commands to run next."""
    if report.unseen:
        yield "Unseen", ["Could not see into " + listed(map(location, report.unseen))]
    for note in report.notes:
        yield "Note", [note]
    commands = (("mlxnan replay", report.capture), ("python", report.repro))
    if lines := [f"{command} {shlex.quote(path)}" for command, path in commands if path]:
        yield "Next", lines


def _account(report: Findings) -> Iterator[tuple[str, str, bool]]:
    """Yield each label and its sentence, and whether the short text has them."""
    origin = report.origin
    if report.upstream is not None and report.upstream.cause != "data":
        yield "Root", report.upstream.why, True
    if report.why:
        yield "Why", report.why, True
    if origin is not None and origin.operands:
        yield "Inputs", "; ".join(origin.operands), False
    if origin is not None and origin.stack and (inner := origin.stack[-1]).in_mlx:
        code = inner.text().strip()
        yield "In MLX", f"{location(inner)} in {inner.qualified_name}: {code}", False
    if report.written is not None:
        frame, name = report.written.frame, report.written.input
        where = f"was written at {location(frame)}" if frame and not name else f"came in {name}"
        where = where if frame or name else "came as data"
        yield "Mask", f"The {report.written.value} {where}.", True
    if report.path:
        yield "Path", _path(report.path), False
    if report.results:
        yield "Result", listed(map(_result, report.results)), origin is None
    if report.opinions:
        yield "Checked", _opinions(report), False
    if report.verdict:  # the reason for a wrong kernel has said as much
        yield "Compile", report.verdict, report.kernel is None


def _opinions(report: Findings) -> str:
    text = "; ".join(f"{opinion.how}: {opinion.value}" for opinion in report.opinions)
    if not report.smallest_shapes:
        return text
    shapes = " and ".join(str(list(shape)) for shape in report.smallest_shapes)
    return f"{text}. It still fails with inputs of shape {shapes}."


def _result(result: BadResult) -> str:
    counts = [f"{n:,} {kind}" for n, kind in ((result.nan, "NaN"), (result.inf, "Inf")) if n]
    return f"{result.name} ({', '.join(counts)})"


def _path(path: tuple[PathStep, ...]) -> str:
    """Return the first few steps and those where the value changes, with the rest counted."""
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


def best_fixes(fixes: Sequence[Fix]) -> list[Fix]:
    """Return the first cures and guards, the close ones first. If all fail, return some of them."""
    working = [fix for fix in fixes if fix.works]
    working.sort(key=lambda fix: (fix.verdict != "cures", (fix.moved or 0) > _CLOSE))
    return (working if any(fix.finite for fix in fixes) else list(fixes))[:_FIXES_SHOWN]


def no_cure(fixes: Sequence[Fix]) -> str:
    """Return what the short text says in place of fixes that only hide the fault."""
    hiding = [fix for fix in fixes if fix.verdict == "hides"]
    flaws = dict.fromkeys(_FLAWS[fix.flaw] for fix in hiding if fix.flaw)
    count = f"{counted(len(hiding), 'change')} only hide{'s' if len(hiding) == 1 else ''} it"
    return f"No cure: {count} ({listed(flaws)})." if flaws else f"No cure: {count}."


def typed(fix: Fix, origin: Place | None = None) -> str | None:
    """Return the code of a fix, after the line that it replaces. The origin's file goes unsaid."""
    if fix.frame is None or fix.code is None:
        return fix.code
    is_near = (
        origin is not None and origin.frame is not None and origin.frame.file == fix.frame.file
    )
    return f"{fix.frame.line if is_near else location(fix.frame)} | {fix.code}"


def outcome(fix: Fix) -> str:
    """Return what came of a change, such as "cures, within 0.03% of float32"."""
    if (place := fix.next_origin) is not None:
        return f"finite here, but {op_in(place.phase, place.op)}{at(place.frame)} fails next"
    if not fix.finite:
        return "still not finite"
    verdict = fix.verdict if fix.value is None else f"{fix.verdict} (result {fix.value:.4g})"
    if fix.flaw is not None and (fix.flaw != "departs" or not _CLOSE < (fix.moved or 0) < 1e3):
        return f"{verdict}: {_FLAWS[fix.flaw]}"
    if fix.moved is None or fix.baseline is None:
        return verdict
    kind, op = fix.baseline.kind, fix.baseline.op
    distance = f"{fix.moved * 100:.2g}%" if fix.moved < 0.995 else f"{fix.moved:,.3g}x"
    distance = "0.001%" if fix.moved < 1e-5 else distance
    if kind in ("float32", "float64", "uncompiled"):
        if fix.moved > _CLOSE and fix.verdict == "cures":  # as for a sum that is nearly 0
            return f"{verdict}, agrees with {kind} at the origin"
        if fix.moved > _CLOSE:
            return f"{verdict}, {distance} away from {kind}"
        return f"{verdict}, {f'within {distance} of' if fix.moved else 'the same as'} {kind}"
    if fix.flaw is not None:
        return f"{verdict}: {_FLAWS[fix.flaw]}"
    values = "the other values" if kind == "results" else f"{op}'s other {kind}s"
    return f"{verdict}, {values} {f'move by up to {distance}' if fix.moved else 'unchanged'}"


def _kernel_rows(fault: KernelFault, verbose: bool) -> Iterator[Row]:
    """Yield the rows about a wrong kernel. Its generated source is only for the verbose text."""
    lines = few(_source_lines(fault.lines), _LINES_SHOWN)
    yield "Kernel" if fault.cause != "simplifier" else "Region", [_kernel_title(fault), *lines]
    op = op_in(fault.wrong.phase, fault.wrong.op)
    at = f" at {list(fault.index)}" if fault.index else ""
    values = f"{op}{at} is {fault.compiled} compiled and {fault.eager} uncompiled"
    yield "Values", [values + (", a difference of rounding only." if fault.rounding else ".")]
    if fault.after is not None:
        call = f" the call at {location(fault.after.call)} of" if fault.after.call else ""
        name = kernel_name(fault.after.name)
        first = f"It is wrong only after{call} {fault.after.function}() built {name}"
        after = _source_lines(fault.after.lines)[:_LINES_SHOWN]
        yield "After", [first + (":" if after else "."), *after]
    elif fault.cause == "history":
        yield "After", ["It is right with an empty kernel cache. No one call seen here spoils it."]
    if fault.source and verbose:
        yield "Source", _statements(fault)


def _kernel_title(fault: KernelFault) -> str:
    if fault.cause == "simplifier":
        title = "No kernel is wrong alone: compile merges or drops some of these ops"
    else:
        title = kernel_name((fault.real or fault.region).name)
    if fault.alternatives:
        title += f" (or {', '.join(map(kernel_name, fault.alternatives))}, of the same op)"
    size = counted(len(fault.region.ops), "op")
    return f"{title}, {'shrunk to' if fault.smallest else 'when the budget ended within'} {size}:"


def _statements(fault: KernelFault) -> list[str]:
    """Return the arithmetic of the generated source. The JSON has the whole text."""
    lines = [line.strip() for line in (fault.source or "").splitlines()]
    if fault.reconstructed:
        return ["A reconstruction, since no generated source was found:", *lines]
    lines = [line for line in lines if re.match(r"\S+ tmp_\w+ = ", line)]
    return few(lines, _STATEMENTS_SHOWN)


def _source_lines(frames: tuple[Frame, ...]) -> list[str]:
    return [f"{location(frame)} | {frame.text().strip()}" for frame in frames]

"""The report as one screen of text."""

import io
import itertools
import linecache
import math
import shlex
import sys
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from mlxnan.report import kernel_text
from mlxnan.report.data import BadResult, Fix, Frame, PathStep, Place, Report
from mlxnan.report.words import counted, location, spelled

_WIDEST = 100
_PATH_STEPS_SHOWN = 4
_LISTED = 3


def stderr_console() -> Console:
    """Rich takes care of `NO_COLOR`, pipes and `COLUMNS`."""
    console = Console(file=sys.__stderr__, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = int(min(console.width, 80))
    console.width = min(console.width, _WIDEST)
    return console


def show(report: Report, console: Console) -> None:
    """Print a report, with no trailing spaces to spoil a paste."""
    for part in _parts(report, console.width):
        for segments in console.render_lines(part, pad=False):
            line = Text.assemble(*((text, style or "") for text, style, _ in segments))
            line.rstrip()
            console.print(line, soft_wrap=True)


def as_text(report: Report) -> str:
    text = io.StringIO()
    show(report, Console(file=text, width=80, color_system=None, force_jupyter=False))
    return text.getvalue().rstrip()


def literal(text: str, style: str = "") -> Text:
    """Names and source lines are the user's: no markup or control character in them may act."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text), style)


def _parts(report: Report, width: int) -> Iterator[RenderableType]:
    headline = literal(report.headline, "bold red" if report.found else "bold")
    yield _spread(headline, report.when or "", width)
    if report.origin is not None:
        yield from _excerpt(report.origin, width)
    if report.nan is not None and report.nan != report.origin:
        if report.origin is not None and report.nan.frame == report.origin.frame:
            yield Padding(literal(f"then {_finding(report.nan)}", "red"), (0, 0, 0, 4))
        else:
            yield from _excerpt(report.nan, width)
    table = Table.grid(padding=(0, 1))
    table.add_column(style="bold", width=7)
    table.add_column(overflow="fold")
    for label, content in _rows(report, width - 10):
        table.add_row(label, literal(content) if isinstance(content, str) else content)
    if table.row_count:
        yield Text()
        yield Padding(table, (0, 0, 0, 2))


def _spread(left: Text, right: str, width: int) -> Text:
    """`right` at the right edge, on the same line if both fit."""
    note = literal(right, "dim")
    gap = width - left.cell_len - note.cell_len
    if gap >= 2 or not right:
        return Text.assemble(left, " " * gap, note)
    return Text.assemble(left, "\n", " " * (width - note.cell_len), note)


def _excerpt(place: Place, width: int) -> Iterator[RenderableType]:
    frame, finding = place.frame, literal(_finding(place), "red")
    yield Text()
    if frame is None:
        yield Padding(finding, (0, 0, 0, 2))
        return
    function = (frame.qualified_name or frame.function).rpartition("<locals>.")[2]
    title = literal(f"  {location(frame)} in {function}", "cyan")
    yield _spread(title, "input" if place.kind == "input" else f"{place.phase} pass", width)
    number = f"    {frame.line} | "
    gutter = " " * (len(number) - 2) + "| "
    code, carets = _source(frame, width - len(number))
    if code:
        yield Text.assemble((number, "dim"), code)
    if carets and len(gutter) + len(carets) + 1 + finding.cell_len <= width:
        yield Text.assemble((gutter, "dim"), (carets + " ", "red"), finding)
        return
    if carets:
        yield Text.assemble((gutter, "dim"), (carets, "red"))
    for line in finding.wrap(Console(), max(width - len(gutter), 10)):
        yield Text.assemble((gutter, "dim"), line)


def _source(frame: Frame, room: int) -> tuple[str, str]:
    """The source line, cut to fit around the call, and carets to go under the call."""
    raw = linecache.getline(frame.file, frame.line).rstrip().encode()
    start, end = frame.column or 0, frame.end_column or len(raw)
    parts = [part.decode(errors="replace") for part in (raw[:start], raw[start:end], raw[end:])]
    before, call, after = (literal(part.replace("\t", " ")).plain for part in parts)
    before = before.lstrip()
    if cell_len(before + call) > room and cell_len(before) > room // 3:
        before = "..." + before[-(room // 3) :]
    line = Text((before + call + after).lstrip())
    if line.cell_len > room:
        line.truncate(room - 3)
        line.append("...")
    carets = " " * cell_len(before) + "^" * cell_len(call)
    return line.plain, carets[:room] if frame.column is not None and call else ""


def _finding(place: Place) -> str:
    subject = place.input or place.op
    if place.part != "value":
        subject = f"{place.part} of {subject}"
    size, value = math.prod(place.shape), spelled(place.value)
    if not place.shape:
        return f"{subject}: the value is {value}"
    verb = "is" if place.count == 1 else "are"
    at = f"{'at' if place.count == 1 else 'one at'} {list(place.index)}"
    return f"{subject}: {place.count:,} of {counted(size, 'value')} {verb} {value}, {at}"


def _rows(report: Report, room: int) -> Iterator[tuple[str, RenderableType]]:
    if report.why:
        yield "Why", report.why
    if report.origin is not None and report.origin.operands:
        yield "Inputs", "; ".join(report.origin.operands)
    if report.origin is not None and report.origin.stack and report.origin.stack[-1].in_mlx:
        inner = report.origin.stack[-1]
        code = linecache.getline(inner.file, inner.line).strip()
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
    if report.kernel is not None:
        for label, lines in kernel_text.fault_rows(report.kernel):
            yield label, Text("\n").join(map(literal, lines))
    for hazard in report.hazards:
        yield "Frozen", f"{location(hazard.frame)}: {hazard.advice}"
    if report.fixes:
        yield "Tried", _fixes(report.fixes, room)
    if report.unseen:
        yield "Unseen", "Could not see into " + _listed([location(f) for f in report.unseen])
    for note in report.notes:
        yield "Note", note
    if report.repro:
        yield "Next", f"python {shlex.quote(report.repro)}"


def _opinions(report: Report) -> str:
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
    op = f"grad of {step.op}" if step.phase == "backward" else step.op
    if step.value is None:
        return op
    return " ".join(filter(None, (step.module, op, f"({spelled(step.value)})")))


def _fixes(fixes: tuple[Fix, ...], room: int) -> Text:
    """Side by side if that fits, or else with each outcome under its change."""
    rows = [
        (literal(fix.change), literal(_outcome(fix), "green" if fix.finite else "yellow"))
        for fix in fixes
    ]
    changes, outcomes = (max(text.cell_len for text in side) for side in zip(*rows, strict=True))
    if changes + 2 + outcomes <= room:
        lines = [
            change + " " * (changes + 2 - change.cell_len) + outcome for change, outcome in rows
        ]
    else:
        lines = [line for change, outcome in rows for line in (change, Text("    ") + outcome)]
    return Text("\n").join(lines)


def _outcome(fix: Fix) -> str:
    if not fix.finite:
        return "still not finite"
    finite = "finite" if fix.value is None else f"finite ({fix.value:.4g})"
    if fix.moved is None:
        return f"{finite}, nothing to compare"
    if fix.moved == 0:
        return f"{finite}, equal to {fix.reference}"
    distance = f"{fix.moved * 100:.2g}%" if fix.moved < 0.995 else f"{fix.moved:.2g}x"
    return f"{finite}, {'<0.001%' if fix.moved < 1e-5 else distance} from {fix.reference}"

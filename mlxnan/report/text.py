"""The report as one screen of text."""

import io
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from mlxnan.core.console import literal
from mlxnan.core.source import Frame, Place
from mlxnan.report import rows
from mlxnan.report.findings import Findings
from mlxnan.report.model import Fix, Row
from mlxnan.report.words import location


def print_report(report: Findings, console: Console) -> None:
    """Print a report, with no trailing spaces to spoil a paste."""
    for part in _parts(report, console.width):
        for segments in console.render_lines(part, pad=False):
            line = Text.assemble(*((text, style or "") for text, style, _ in segments))
            line.rstrip()
            console.print(line, soft_wrap=True)


def as_text(report: Findings) -> str:
    text = io.StringIO()
    print_report(report, Console(file=text, width=80, color_system=None, force_jupyter=False))
    return text.getvalue().rstrip()


def _parts(report: Findings, width: int) -> Iterator[RenderableType]:
    headline = literal(report.headline, "bold red" if report.found else "bold")
    yield _spread(headline, report.when or "", width)
    if report.origin is not None:
        yield from _excerpt(report.origin, width)
    if report.nan is not None and report.nan != report.origin:
        if report.origin is not None and report.nan.frame == report.origin.frame:
            yield Padding(literal(f"then {rows.finding(report.nan)}", "red"), (0, 0, 0, 4))
        else:
            yield from _excerpt(report.nan, width)
    table = Table.grid(padding=(0, 1))
    table.add_column(style="bold", width=7)
    table.add_column(overflow="fold")
    for label, content in _rows(report, width - 10):
        table.add_row(label, content)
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
    frame, finding = place.frame, literal(rows.finding(place), "red")
    yield Text()
    if frame is None:
        yield Padding(finding, (0, 0, 0, 2))
        return
    title = literal(f"  {location(frame)} in {frame.short_name}", "cyan")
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
    raw = frame.text().encode()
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


def _rows(report: Findings, room: int) -> Iterator[tuple[str, Text]]:
    def joined(row: Row) -> tuple[str, Text]:
        return row[0], Text("\n").join(map(literal, row[1]))

    yield from map(joined, rows.before_fixes(report))
    if report.fixes:
        yield "Tried", _fixes(report.fixes, room)
    yield from map(joined, rows.after_fixes(report))


def _fixes(fixes: tuple[Fix, ...], room: int) -> Text:
    """Side by side if that fits, or else with each outcome under its change."""
    pairs = [
        (literal(fix.change), literal(rows.outcome(fix), "green" if fix.finite else "yellow"))
        for fix in fixes
    ]
    changes, outcomes = (max(text.cell_len for text in side) for side in zip(*pairs, strict=True))
    if changes + 2 + outcomes <= room:
        lines = [
            change + " " * (changes + 2 - change.cell_len) + outcome for change, outcome in pairs
        ]
    else:
        lines = [line for change, outcome in pairs for line in (change, Text("    ") + outcome)]
    return Text("\n").join(lines)

"""Lays a report out as text: one screen by default, or all of it."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from mlxnan.core.console import WIDTH, literal
from mlxnan.core.source import Frame, Place
from mlxnan.report import rows
from mlxnan.report.findings import Findings
from mlxnan.report.model import Fix, Row
from mlxnan.report.words import location

HEIGHT = 30
_INDENT = 10  # of a row's text, after its label
_LEAST_CUT = 4  # lines. Rather than cut a row to fewer, a less useful one is left out.
_MORE = "--verbose, or report.text(verbose=True), shows the whole report."

# The order in which rows go when the screen is full. The last kind never goes.
_SPARE, _USEFUL, _NOTE, _ESSENTIAL = range(4)
_RANKS = dict.fromkeys(["Root", "Cause", "Why", "Tried", "Skipped", "Next"], _ESSENTIAL) | {
    "Note": _NOTE
}


@dataclass
class _Block:
    """A row, wrapped to the width."""

    label: str
    lines: list[Text]
    rank: int


def print_report(report: Findings, console: Console, verbose: bool = False) -> None:
    """Print a report, with no trailing spaces to spoil a paste."""
    for line in _Layout(console, verbose).lines(report):
        line.rstrip()
        console.print(line, soft_wrap=True)


def as_text(report: Findings, verbose: bool = False) -> str:
    """Return a report as plain text."""
    text = io.StringIO()
    console = Console(file=text, width=WIDTH, color_system=None, force_jupyter=False)
    print_report(report, console, verbose)
    return text.getvalue().rstrip()


class _Layout:
    def __init__(self, console: Console, verbose: bool) -> None:
        self.console, self.verbose = console, verbose
        self.width = max(console.width, 2 * _INDENT)

    def lines(self, report: Findings) -> list[Text]:
        head = self._headline(report) + self._excerpts(report)
        blocks = whole = self._blocks(report, verbose=True)
        if not self.verbose:
            blocks = self._blocks(report, verbose=False)
            # A narrower terminal gets as much text, in more lines.
            room = HEIGHT * WIDTH // min(self.width, WIDTH) - len(head) - 1
            if blocks != whole or _height(blocks) > room:
                more = _Block("More", self._wrap(Text(_MORE, "dim"), _INDENT), _ESSENTIAL)
                self._fit(blocks, room - len(more.lines))
                blocks.insert(sum(block.label != "Next" for block in blocks), more)
        body = [
            Text.assemble((f"  {'' if i else block.label:7} ", "bold"), line)
            for block in blocks
            for i, line in enumerate(block.lines)
        ]
        return [*head, Text(), *body] if body else head

    def _fit(self, blocks: list[_Block], room: int) -> None:
        """Drop spare rows, cut tall ones, and then drop the least useful, until the rest fit."""
        while _height(blocks) > room:
            least = min(reversed(blocks), key=lambda block: block.rank)
            most = 2 if least.rank == _ESSENTIAL else _LEAST_CUT
            tall = [block for block in blocks if len(block.lines) > most and block.label != "Next"]
            if least.rank == _SPARE or (least.rank != _ESSENTIAL and not tall):
                blocks[:] = [block for block in blocks if block is not least]
                continue
            # A part of a command is of no use, so that is cut last.
            tallest = max(tall or blocks, key=lambda block: len(block.lines))
            if len(tallest.lines) == 1:
                return
            tallest.lines = self._cut(tallest.lines, min(len(tallest.lines) - 1, HEIGHT), _INDENT)

    def _blocks(self, report: Findings, verbose: bool) -> list[_Block]:
        before, after = rows.before_fixes(report, verbose), rows.after_fixes(report)
        shown = report.fixes if verbose else rows.best_fixes(report.fixes)
        fixes = self._fixes(shown, report.origin)
        if report.fixes and not fixes:
            fixes = [self._block(("Tried", [rows.no_cure(report.fixes)]))]
        return [*map(self._block, before), *fixes, *map(self._block, after)]

    def _block(self, row: Row) -> _Block:
        label, lines = row
        wrapped = [part for line in lines for part in self._wrap(literal(line), _INDENT)]
        return _Block(label, wrapped, _RANKS.get(label, _USEFUL))

    def _fixes(self, fixes: Sequence[Fix], origin: Place | None) -> list[_Block]:
        """Put outcomes beside their changes if all fit so, or else under them."""
        changes = [literal(fix.change) for fix in fixes]
        colours = ["green" if fix.works else "yellow" for fix in fixes]
        outcomes = list(map(literal, map(rows.outcome, fixes), colours))
        column = max((change.cell_len + 2 for change in changes), default=0)
        is_beside = all(_INDENT + column + each.cell_len <= self.width for each in outcomes)
        blocks: list[_Block] = []
        for fix, change, outcome in zip(fixes, changes, outcomes, strict=True):
            if is_beside:
                lines = [change + " " * (column - change.cell_len) + outcome]
            else:
                lines = self._wrap(change, _INDENT, most=2)
                lines += [Text("    ") + line for line in self._wrap(outcome, _INDENT + 4)]
            if (fix.works or fix.next_origin) and (code := rows.typed(fix, origin)):
                typed = self._wrap(literal(code, "cyan"), _INDENT + 4, most=3)
                lines += [Text("    ") + line for line in typed]
            blocks.append(
                _Block("", lines, _SPARE) if blocks else _Block("Tried", lines, _ESSENTIAL)
            )
        return blocks

    def _wrap(self, text: Text, indent: int = 0, most: int | None = None) -> list[Text]:
        """Wrap text that starts at column `indent`. Only the short text keeps to `most` lines."""
        lines = list(text.wrap(self.console, max(self.width - indent, _INDENT), overflow="fold"))
        return lines if most is None or self.verbose else self._cut(lines, most, indent)

    def _cut(self, lines: list[Text], most: int, indent: int) -> list[Text]:
        if len(lines) <= most:
            return lines
        last = lines[most - 1].copy()
        last.rstrip()
        last.truncate(self.width - indent - 4)
        return [*lines[: most - 1], last + " ..."]

    def _headline(self, report: Findings) -> list[Text]:
        style = "bold red" if report.found else "bold"
        lines = self._wrap(literal(report.headline, style), most=3)
        return lines[:-1] + self._spread(lines[-1], report.when or "")

    def _spread(self, left: Text, right: str) -> list[Text]:
        """Put `right` at the right edge, on the same line if both fit."""
        left.rstrip()
        notes = self._wrap(literal(right, "dim"), most=1)
        gap = self.width - left.cell_len - notes[0].cell_len
        if not right or (gap >= 2 and len(notes) == 1):
            return [Text.assemble(left, " " * gap, notes[0])]
        return [left, *(Text(" " * (self.width - note.cell_len)) + note for note in notes)]

    def _excerpts(self, report: Findings) -> list[Text]:
        """Show the upstream op, the origin and where it became NaN. A line is shown once."""
        places = [(report.upstream.place, report.upstream.finding)] if report.upstream else []
        for place in report.origin, report.nan if report.nan != report.origin else None:
            if place is not None and (self.verbose or len(places) < 2):
                places.append((place, ("then " if places else "") + rows.finding_in(report, place)))
        lines: list[Text] = []
        last: tuple[list[Text], list[Text]] = [], []
        for place, finding in places:
            source, marks = self._excerpt(place, finding)
            is_new = source != last[0]
            lines += source + marks if is_new else [x for x in marks if x not in last[1][:1]]
            last = source, marks
        return lines

    def _excerpt(self, place: Place, words: str) -> tuple[list[Text], list[Text]]:
        """Return the lines that show a place's source, and those that say what it gave."""
        frame, finding = place.frame, literal(words, "red")
        if frame is None:
            return [Text()], [Text("  ") + line for line in self._wrap(finding, 2, most=2)]
        phase = "input" if place.kind == "input" else f"{place.phase} pass"
        title = literal(f"{location(frame)} in {frame.short_name}").plain
        if not self.verbose and cell_len(title) > self.width - len(phase) - 4:
            title = literal(location(frame)).plain  # the function's name matters less
            title = _tail(title, self.width - len(phase) - 4)
        *above, last = (Text("  ") + line for line in self._wrap(Text(title, "cyan"), 2))
        source = [Text(), *above, *self._spread(last, phase)]
        number = f"    {frame.line} | "
        code, carets = _source(frame, self.width - len(number))
        if code:
            source.append(Text.assemble((number, "dim"), code))
        if carets and len(number) + len(carets) + 1 + finding.cell_len <= self.width:
            marks = [Text(carets + " ", "red") + finding]
        else:
            marks = [Text(carets, "red")] if carets else []
            marks += self._wrap(finding, len(number), most=2)
        return source, [Text.assemble(("| ".rjust(len(number)), "dim"), mark) for mark in marks]


def _height(blocks: list[_Block]) -> int:
    return sum(len(block.lines) for block in blocks)


def _tail(text: str, room: int) -> str:
    """Return as much of the end of a text as fits in `room` columns."""
    if cell_len(text) <= room:
        return text
    text = text[-max(room, 1) :]
    while text and cell_len(text) > room - 3:
        text = text[1:]
    return "..." + text


def _source(frame: Frame, room: int) -> tuple[str, str]:
    """Return the source line, cut to fit around the call, and carets to go under the call."""
    raw = frame.text().encode()
    start, end = frame.column or 0, frame.end_column or len(raw)
    parts = [part.decode(errors="replace") for part in (raw[:start], raw[start:end], raw[end:])]
    before, call, after = (literal(part.replace("\t", " ")).plain for part in parts)
    before = before.lstrip()
    if cell_len(before + call) > room:
        before = _tail(before, room // 3 + 3)
    line = Text((before + call + after).lstrip())
    if line.cell_len > room:
        line.truncate(room - 3)
        line.append("...")
    carets = " " * cell_len(before) + "^" * cell_len(call)
    return line.plain, carets[:room] if frame.column is not None and call else ""

"""Where a fault went: source lines with their stacks, and the causal path as a graph."""

import itertools
from collections.abc import Iterator

from mlxnan.core.source import Frame, PathStep, Place
from mlxnan.report import rows
from mlxnan.report.findings import Findings
from mlxnan.report.page.markup import Content, Html, folded, section, tag
from mlxnan.report.words import counted, listed, location, op_in, spelled

_AROUND = range(-2, 3)
_MOST_BEFORE, _MOST_CHARACTERS = 120, 400  # of a generated line
_MOST_FRAMES = 100
_FIRST, _LAST, _MOST_TURNS = 3, 1, 8


def cards(report: Findings) -> Iterator[Html]:
    """Yield a card for the upstream op, the origin, the NaN and each hazard."""
    origin, nan = report.origin, report.nan
    if report.upstream is not None:
        yield _place("Root cause", report.upstream.place, report.upstream.finding)
    if origin is not None:
        yield _place(
            "Origin", origin, rows.finding_in(report, origin) if report.comparison else None
        )
    if nan is not None and nan != origin:
        yield _place("Became NaN", nan)
    if origin is None and report.kernel is not None and report.kernel.wrong.frame is not None:
        yield _card("Wrong value", "nan", report.kernel.wrong.frame, "", None)
    for hazard in report.hazards:
        title = hazard.kind.replace("-", " ").capitalize()
        yield _card(title, "inf", hazard.frame, "", tag("p", hazard.advice))


def _tone(value: str | None) -> str:
    """Return the class that colours a place's value."""
    return {"+inf": "inf", "-inf": "low", "finite": "finite"}.get(value or "", "nan")


def _place(title: str, place: Place, wrong: str | None = None) -> Html:
    phase = "input" if place.kind == "input" else f"{place.phase} pass"
    shape = f"{place.dtype} {list(place.shape) or 'scalar'}"
    facts = " · ".join(filter(None, (place.module, shape, phase)))
    finding = tag("p.finding", wrong or rows.finding(place))
    tone = "low" if wrong else _tone(place.value)
    return _card(title, tone, place.frame, facts, [finding, _stack(place.stack)])


def _card(title: str, kind: str, frame: Frame | None, facts: str, body: Content) -> Html:
    where = _where(frame) if frame else None
    head = tag("header", tag("b.badge", title), where, tag("span.dim", facts))
    return tag(f"section.card.{kind}", head, _excerpt(frame) if frame else None, body)


def _where(frame: Frame) -> Html:
    return tag("span.where", tag("code", location(frame)), " in ", tag("code", frame.short_name))


def _excerpt(frame: Frame) -> Html | None:
    if not frame.text().strip():
        return None
    lines = {i: frame.text(i).expandtabs(4) for i in _AROUND if frame.line + i > 0}
    filled = [i for i, line in lines.items() if line.strip()]
    indent = min(len(lines[i]) - len(lines[i].lstrip(" ")) for i in filled)
    shown = (
        tag(
            "div.line" if i else "div.line.here",
            tag("span.number", str(frame.line + i)),
            tag("code", _cut(lines[i][indent:]) if i else _underlined(frame, indent)),
        )
        for i in range(filled[0], filled[-1] + 1)
    )
    return tag("div.source", shown)


def _underlined(frame: Frame, indent: int) -> Content:
    raw = frame.text().encode(errors="backslashreplace")
    start = len(raw) - len(raw.lstrip()) if frame.column is None else frame.column
    end = frame.end_column or len(raw)
    parts = (part.decode(errors="replace") for part in (raw[:start], raw[start:end], raw[end:]))
    before, call, after = (part.expandtabs(4) for part in parts)
    before = before.removeprefix(" " * indent)
    if len(before) > _MOST_BEFORE:
        before = "..." + before[-_MOST_BEFORE:]
    return before, tag("mark", _cut(call)), _cut(after)


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "..."


def _stack(stack: tuple[Frame, ...]) -> Html | None:
    if len(stack) < 2:
        return None
    entries = (
        tag("li", _where(frame), tag("code.dim", _cut(frame.text().strip())))
        for frame in stack[-_MOST_FRAMES:]
    )
    order = "outermost first" if len(stack) <= _MOST_FRAMES else f"the innermost {_MOST_FRAMES}"
    return folded(f"Stack: {counted(len(stack), 'call')}, {order}", tag("ol.stack", entries))


def path_graph(report: Findings) -> Html | None:
    """Draw the path from the origin to the result."""
    if not report.path:
        return None
    nodes = [_written(report.written)] if report.written else []
    if (upstream := report.upstream) is not None:
        frame = upstream.place.frame
        nodes.insert(
            0,
            _node("finite", upstream.place.op, location(frame) if frame else None, upstream.cause),
        )
    nodes += _steps(report.path, _tone(report.origin.value if report.origin else None))
    nodes.append(_result(report))
    items = (tag("li", _edge() if i else None, node) for i, node in enumerate(nodes))
    return section("Path", tag("ol.path", items))


def _steps(path: tuple[PathStep, ...], kind: str) -> Iterator[Html]:
    turns = [i for i, step in enumerate(path) if step.value or step.phase != path[i - 1].phase]
    shown = {*range(_FIRST), *turns[:_MOST_TURNS], *range(len(path) - _LAST, len(path))}
    for is_shown, group in itertools.groupby(enumerate(path), lambda pair: pair[0] in shown):
        steps = [step for _, step in group]
        if not is_shown and len(steps) > 1:
            yield _node(f"{kind}.many", f"{len(steps):,} more ops", _modules(steps))
            continue
        for step in steps:
            kind = _tone(step.value) if step.value else kind
            op = step.op if step.in_rule else op_in(step.phase, step.op)
            yield _node(kind, op, step.module, step.value and spelled(step.value))


def _modules(steps: list[PathStep]) -> str | None:
    modules = [step.module for step in steps if step.module]
    return " to ".join(dict.fromkeys(modules[:1] + modules[-1:])) or None


def _written(place: Place) -> Html:
    where = place.input or (location(place.frame) if place.frame else None)
    return _node("finite", f"written {spelled(place.value)}", where)


def _result(report: Findings) -> Html:
    results = report.results
    kind = "nan" if any(result.nan for result in results) else "inf" if results else "finite"
    names = listed((result.name for result in results), most=1) if results else None
    return _node(f"{kind}.end", "result", names)


def _node(kind: str, title: str, detail: str | None, turns_to: str | None = None) -> Html:
    badge = tag("b.badge", turns_to) if turns_to else None
    name = tag("span", tag("code", title), badge)
    small = tag("small", detail) if detail else None
    return tag(f"div.node.{kind}.{'turn' if turns_to else ''}", name, small)


def _edge() -> Html:
    arrow = tag("path", d="M2 6H19M14 2L19 6L14 10")
    return tag("svg.edge", arrow, width=22, height=12, aria_hidden="true")

"""The causal path as a graph: a node for each op that matters, and one for each run of others."""

import itertools
from collections.abc import Iterator

from mlxnan.core.source import PathStep, Place
from mlxnan.report.findings import Findings
from mlxnan.report.page.markup import Html, section, tag
from mlxnan.report.page.source import tone
from mlxnan.report.words import location, op_in, spelled

_FIRST, _LAST, _MOST_TURNS = 3, 1, 8


def graph(report: Findings) -> Html | None:
    if not report.path:
        return None
    nodes = [_written(report.written)] if report.written else []
    nodes += _steps(report.path, tone(report.origin.value if report.origin else None))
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
            kind = tone(step.value) if step.value else kind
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
    more = f" and {len(results) - 1:,} more" if len(results) > 1 else ""
    return _node(f"{kind}.end", "result", results[0].name + more if results else None)


def _node(kind: str, title: str, detail: str | None, turns_to: str | None = None) -> Html:
    badge = tag("b.badge", turns_to) if turns_to else None
    name = tag("span", tag("code", title), badge)
    small = tag("small", detail) if detail else None
    return tag(f"div.node.{kind}.{'turn' if turns_to else ''}", name, small)


def _edge() -> Html:
    arrow = tag("path", d="M2 6H19M14 2L19 6L14 10")
    return tag("svg.edge", arrow, width=22, height=12, aria_hidden="true")

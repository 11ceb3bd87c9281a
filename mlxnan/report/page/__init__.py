"""The report as HTML: one self-contained page, or a fragment for a notebook. It has no script."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from mlxnan.report import rows
from mlxnan.report.findings import Findings
from mlxnan.report.model import Fix, Row
from mlxnan.report.page import elements, history, kernels, magnitudes, path, source, style
from mlxnan.report.page.markup import Content, Html, section, tag
from mlxnan.report.sections.figures import Figures
from mlxnan.report.sections.headroom import Headroom


def as_fragment(report: Findings) -> str:
    return f"<style>{style.REPORT}</style>{_article(report)}"


def as_page(report: Findings) -> str:
    sheet = style.PAGE + style.REPORT
    digest = base64.b64encode(hashlib.sha256(sheet.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; img-src data:; base-uri 'none'"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<link rel="icon" href="data:,">'  # or a browser asks the server for one
        f"{tag('title', f'mlxnan: {report.headline}')}<style>{sheet}</style></head>"
        f"<body>{tag('main', _article(report))}</body></html>"
    )


def _article(report: Findings) -> Html:
    figures = report.figures or Figures()
    words = source.places(report), _table(_worded(report, figures)), _fixes(report.fixes)
    halves = tag("div", words), tag("div", _drawings(report, figures))
    # A wide screen has room for both side by side.
    body = tag("div.body.two" if report.path else "div.body", _heading(report), halves)
    # The last two classes keep a notebook from setting what lies between dollar signs as maths.
    return tag("article.mlxnan.tex2jax_ignore.mathjax_ignore", body)


def _drawings(report: Findings, figures: Figures) -> Iterator[Content]:
    yield path.graph(report)
    yield _magnitudes(report, figures)
    if report.headroom is not None:
        yield _headroom(report.headroom)
    yield elements.maps(figures.maps)
    if report.history is not None:
        yield history.charts(report.history)
    yield kernels.listing(report, figures)


def _heading(report: Findings) -> Html:
    kind, status = ("nan", "Fault found") if report.found else ("finite", "No alarm")
    if report.hazards and not report.results and report.origin is None:
        kind, status = "inf", "Hazard"
    above = (
        tag("b.badge", status),
        tag("span.dim", " · ".join(filter(None, ("mlxnan", report.when)))),
    )
    return tag(f"header.top.{kind}", tag("p", above), tag("h1", report.headline))


def _worded(report: Findings, figures: Figures) -> Iterator[Row]:
    """The rows of the text, but for those that the page draws."""
    undrawn = tuple(
        each for each in report.sections if each not in (report.history, report.headroom)
    )
    rest = replace(report, path=(), hazards=(), sections=undrawn)
    yield from rows.before_fixes(rest)
    if report.headroom is not None:
        yield from report.headroom.verdicts()
    yield from rows.after_fixes(rest)
    yield from (("Note", [sentence]) for sentence in figures.left_out)


def _table(labelled: Iterable[Row]) -> Html | None:
    pairs = [(tag("dt", label), tag("dd", _lines(label, lines))) for label, lines in labelled]
    return tag("dl", pairs) if pairs else None


def _lines(label: str, lines: Sequence[str]) -> Iterator[Html]:
    """Code, commands and columns that are lined up with spaces need a fixed width."""
    for line in lines:
        is_code = label in ("Next", "Source") or " | " in line
        yield tag("div.code" if is_code else "div.columns" if "  " in line else "div", line)


def _fixes(fixes: Sequence[Fix]) -> Html | None:
    items = [
        tag(
            "li.fix.good" if fix.finite else "li.fix.inf",
            tag("span", fix.change),
            tag("b", rows.outcome(fix)),
        )
        for fix in fixes
    ]
    return section("Tried", tag("ul", items)) if items else None


def _magnitudes(report: Findings, figures: Figures) -> Html | None:
    if not figures.layers:
        return None
    named = [place.module for place in (report.origin, report.nan) if place and place.module]
    named += [name for name, _ in figures.spoiled[:1]]
    caveat = tag("p.dim", "These are the values without mx.compile.") if report.kernel else None
    chart = magnitudes.chart(figures.layers, figures.spoiled, named)
    return section("Magnitude by layer", caveat, chart)


def _headroom(headroom: Headroom) -> Html:
    first = [name for name, _ in headroom.overflows[:3]]
    chart = magnitudes.chart(headroom.layers, named=first) if headroom.layers else None
    return section("Headroom by layer", tag("p.dim", headroom.coverage()), chart)

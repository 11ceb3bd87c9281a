"""The report as HTML: one self-contained page, or a fragment for a notebook. It has no script.

This file arranges the page, `markup.py` builds its tags, and each other file draws one part.
"""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from mlxnan.report import rows
from mlxnan.report.findings import Findings
from mlxnan.report.model import Fix, Row
from mlxnan.report.page import charts, errors, kernels, places, style
from mlxnan.report.page.markup import Content, Html, section, tag
from mlxnan.report.sections.figures import Figures
from mlxnan.report.sections.headroom import Headroom


def as_fragment(report: Findings) -> str:
    """Return a report with its style, for a notebook."""
    return f"<style>{style.REPORT}</style>{_article(report)}"


def as_page(report: Findings) -> str:
    """Return a report as a whole page, which loads nothing."""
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
    words = places.cards(report), _table(_worded(report, figures)), _fixes(report.fixes)
    halves = tag("div", words), tag("div", _drawings(report, figures))
    # A wide screen has room for both side by side.
    body = tag("div.body.two" if report.path else "div.body", _heading(report), halves)
    # The last two classes keep a notebook from setting what lies between dollar signs as maths.
    return tag("article.mlxnan.tex2jax_ignore.mathjax_ignore", body)


def _drawings(report: Findings, figures: Figures) -> Iterator[Content]:
    if report.divergence is not None:
        yield charts.divergence_plots(report.divergence)
    if report.comparison is not None:
        yield errors.error_by_layer(report.comparison)
    yield places.path_graph(report)
    yield _magnitudes(report, figures)
    if report.headroom is not None:
        yield _headroom(report.headroom)
    yield charts.element_maps(figures.maps)
    if report.history is not None:
        yield charts.history_plots(report.history)
    yield kernels.listing(report, figures)


def _heading(report: Findings) -> Html:
    kind, status = ("nan", "Fault found") if report.found else ("finite", "No alarm")
    if report.hazards and not report.results and report.origin is None:
        kind, status = "inf", "Hazard"
    when = " · ".join(filter(None, ("mlxnan", report.when)))
    above = tag("b.badge", status), tag("span.dim", when)
    return tag(f"header.top.{kind}", tag("p", above), tag("h1", report.headline))


def _worded(report: Findings, figures: Figures) -> Iterator[Row]:
    """Yield the rows of the verbose text, but for those that the page draws."""
    drawn = report.history, report.headroom, report.comparison
    undrawn = tuple(each for each in report.sections if each not in drawn)
    rest = replace(report, path=(), hazards=(), sections=undrawn)
    yield from rows.before_fixes(rest)
    if report.headroom is not None:
        yield from report.headroom.verdicts()
    if report.comparison is not None:
        yield from report.comparison.worded()
    yield from rows.after_fixes(rest)
    yield from (("Note", [sentence]) for sentence in figures.left_out)


def _table(labelled: Iterable[Row]) -> Html | None:
    pairs = [(tag("dt", label), tag("dd", _lines(label, lines))) for label, lines in labelled]
    return tag("dl", pairs) if pairs else None


def _lines(label: str, lines: Sequence[str]) -> Iterator[Html]:
    """Yield a row's lines. Code, commands and columns of spaces get a fixed width."""
    for line in lines:
        is_code = label in ("Next", "Source") or " | " in line
        yield tag("div.code" if is_code else "div.columns" if "  " in line else "div", line)


def _fixes(fixes: Sequence[Fix]) -> Html | None:
    items = []
    for fix in fixes:
        is_typed = fix.code and (fix.works or fix.next_origin)
        code = tag("code.typed", rows.typed(fix)) if is_typed else None
        kind = "li.fix.good" if fix.works else "li.fix.inf"
        items.append(tag(kind, tag("span", fix.change), tag("b", rows.outcome(fix)), code))
    return section("Tried", tag("ul", items)) if items else None


def _magnitudes(report: Findings, figures: Figures) -> Html | None:
    if not figures.layers:
        return None
    named = [place.module for place in (report.origin, report.nan) if place and place.module]
    named += [name for name, _ in figures.spoiled[:1]]
    caveat = tag("p.dim", "These are the values without mx.compile.") if report.kernel else None
    chart = charts.magnitudes(figures.layers, figures.spoiled, named)
    return section("Magnitude by layer", caveat, chart)


def _headroom(headroom: Headroom) -> Html:
    first = [name for name, _ in headroom.overflows[:3]]
    chart = charts.magnitudes(headroom.layers, named=first) if headroom.layers else None
    return section("Headroom by layer", tag("p.dim", headroom.coverage()), chart)

"""The results before the failure, one small chart for each."""

import math

from mlxnan.report.page.markup import Html, at, section, tag
from mlxnan.report.sections.headroom import magnitude
from mlxnan.report.sections.history import History, Series

_MOST_CHARTS = 6
_HEIGHT, _MARGIN = 84, 6  # in pixels


def charts(history: History) -> Html:
    series, grew = history.series(), [growth.name for growth in history.growth]
    scalars = {name: None for point in history.points for name in point.scalars}
    names = [name for name in dict.fromkeys([*grew, *scalars, *series]) if name in series]
    figures = (
        _chart(
            name if name in scalars else f"largest in {name}", series[name], history, name in grew
        )
        for name in names[:_MOST_CHARTS]
    )
    words = (tag("p", line) for _, lines in history.rows() for line in lines)
    return section("History", words, tag("div.history", figures))


def _chart(title: str, series: Series, history: History, grew: bool) -> Html:
    values = [value for _, value in series]
    low, high = min(values), max(values)
    is_log = low > 0 and high / 100 > low
    scaled = [math.log10(value) if is_log else value / 2 for value in values]  # /2: no overflow
    least, span = min(scaled), max(scaled) - min(scaled)
    first = series[0][0]
    points = [
        (
            (step - first) / max(history.failed_at - first, 1),
            round(_MARGIN + (_HEIGHT - 2 * _MARGIN) * (1 - (y - least) / span if span else 0.5), 1),
        )
        for (step, _), y in zip(series, scaled, strict=True)
    ]
    kind = "inf" if grew else "activation"
    line = tag(f"polyline.{kind}", points=" ".join(f"{x:.4f},{y}" for x, y in points))
    shapes = [
        tag("svg", line, viewBox=f"0 0 1 {_HEIGHT}", preserveAspectRatio="none"),
        tag(f"circle.{kind}", cx=at(points[-1][0]), cy=points[-1][1], r=3),
        tag("line.limit.nan", x1="100%", x2="100%", y1=0, y2=_HEIGHT),
    ]
    extent = f"{magnitude(low)} to {magnitude(high)}{', log scale' * is_log}"
    ends = f"{history.unit} {first:,}", f"fails at {history.failed_at:,}"
    return tag(
        "figure",
        tag("figcaption", tag("code", title), tag("small", extent)),
        tag("svg.wide", shapes, height=_HEIGHT, role="img", aria_label=f"{title}: {extent}"),
        tag("div.ends", (tag("small", end) for end in ends)),
    )

"""The charts: magnitude by layer, results over time, and maps of the bad elements."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from mlxnan.report.page import layer_charts
from mlxnan.report.page.markup import Content, Html, at, legend, section, tag
from mlxnan.report.sections.divergence import Divergence
from mlxnan.report.sections.figures import CELL_KINDS, FINITE, ElementMap, axis_across
from mlxnan.report.sections.headroom import LIMITS, Layer, Part, Peak, magnitude, notable, percent
from mlxnan.report.sections.history import History, Series
from mlxnan.report.words import counted

Spoiled = Collection[tuple[str, Part]]

_PARTS: tuple[Part, ...] = ("activation", "gradient")
_MOST_BARS = 20
_MOST_DECADES = 12  # below float16's limit
_MOST_PLOTS = 6
_PLOT_HEIGHT, _MARGIN = 84, 6  # of a history, in pixels
_CLASSES = {"m": "low", "p": "inf", "n": "nan"}
_LARGEST_CELL, _MAP_WIDTH, _MAP_HEIGHT, _RING = 22, 192, 128, 2  # in pixels


class _Scale:
    """Maps a magnitude to 0..1, where 1 is Inf or NaN. A far limit is not to scale."""

    _FAR = 0.93

    def __init__(self, peaks: list[Peak]) -> None:
        dtypes = Counter(peak.dtype for peak in peaks if not peak.stays_wide)
        dtypes = dtypes or Counter(peak.dtype for peak in peaks)
        self.limits = {name: LIMITS[name] for name in ("float16", *dict(dtypes.most_common(1)))}
        powers = [math.log10(peak.value) for peak in peaks if peak.value]
        self.low = math.floor(max(min([*powers, 0]) - 0.3, 5 - _MOST_DECADES))
        self.high = max([*powers, 5.0])
        if (farthest := math.log10(max(self.limits.values()))) < self.high + 3:
            self.high = max(self.high, farthest)
        self._is_broken = farthest > self.high
        self._values_end = 0.8 if self._is_broken else self._FAR

    def __call__(self, value: float) -> float:
        power = math.log10(value) if value else self.low
        if power > self.high:
            return self._FAR
        return max(power - self.low, 0) / (self.high - self.low) * self._values_end

    def remark(self, limit: float) -> str:
        return " (not to scale)" if math.log10(limit) > self.high else ""

    def ticks(self, most: int) -> Iterator[tuple[float, str]]:
        step = math.ceil((self.high - self.low + 1) / most)
        for power in range(-(-self.low // step) * step, math.floor(self.high) + 1, step):
            yield self(10.0**power), f"{10.0**power:g}" if -2 <= power <= 3 else f"1e{power}"
        if self._is_broken:
            yield self._FAR, f"{max(self.limits.values()):.0e}".replace("+", "")


def magnitudes(
    layers: Sequence[Layer], spoiled: Spoiled = (), named: Collection[str] = ()
) -> Content:
    """Draw each layer's peaks. Among many, the `named` get a bar before the large."""
    scale = _Scale([peak for layer in layers for peak in layer.peaks.values()])
    spoiled = set(spoiled)
    key = _legend(layers, spoiled, scale)
    if len(layers) <= _MOST_BARS:
        return _bars(layers, spoiled, scale), key
    rest = layer_charts.all_bars(layers, lambda some: _bars(some, spoiled, scale))
    bars = _bars(notable(layers, named), spoiled, scale)
    return _overview(layers, spoiled, scale), key, bars, rest


def _legend(layers: Sequence[Layer], spoiled: Spoiled, scale: _Scale) -> Html:
    entries: list[tuple[str, str]] = []
    entries += [(p, f"largest {p}") for p in _PARTS if any(p in layer.peaks for layer in layers)]
    if spoiled:
        entries.append(("nan", "holds Inf or NaN"))
    entries += [
        (f"limit.{_line_style(name)}", f"{name} ends at {magnitude(limit)}" + scale.remark(limit))
        for name, limit in scale.limits.items()
    ]
    return legend(entries)


def _line_style(dtype: str) -> str:
    return "half" if dtype == "float16" else "wide"


def _bars(layers: Sequence[Layer], spoiled: Spoiled, scale: _Scale) -> Html:
    has_gradients = any(x.gradient or (x.name, "gradient") in spoiled for x in layers)
    parts = _PARTS if has_gradients else _PARTS[:1]
    axis = layer_charts.bar_axis(scale.ticks(5), parts)
    bars = (_bar(layer, parts, spoiled, scale) for layer in layers)
    return tag("div.bars.both" if has_gradients else "div.bars", axis, bars)


def _bar(layer: Layer, parts: Sequence[Part], spoiled: Spoiled, scale: _Scale) -> Html:
    shapes, values = [], []
    for row, part in enumerate(parts):
        y, peak = 12.5 - 4.5 * len(parts) + 9 * row, layer.peaks.get(part)
        if peak is not None:
            hint, width = tag("title", _hint(layer, part, peak)), at(max(scale(peak.value), 0.004))
            shapes.append(tag(f"rect.{part}", hint, y=y, width=width, height=8, rx=2))
        kind = "code.value.over" if peak and peak.overflows_float16 else "code.value"
        values.append(tag(kind, magnitude(peak.value) if peak else None))
        if (layer.name, part) in spoiled:
            shapes.append(tag("circle.nan", cx=at(0.99), cy=y + 4, r=4))
    for name, limit in scale.limits.items():
        x = at(scale(limit))
        shapes.append(tag(f"line.limit.{_line_style(name)}", x1=x, x2=x, y1=0, y2=24))
    return layer_charts.bar_row(layer.name, shapes, values)


def _hint(layer: Layer, part: Part, peak: Peak) -> str:
    size = f"{magnitude(peak.value)}, {percent(peak.share)} of {peak.dtype}'s limit"
    return f"{layer.name}: {part} {size}, from {peak.where()}"


def _overview(layers: Sequence[Layer], spoiled: Spoiled, scale: _Scale) -> Html:
    shapes = [
        layer_charts.across(f"limit.{_line_style(name)}", scale(limit))
        for name, limit in scale.limits.items()
    ]
    radius = layer_charts.dot_radius(len(layers))
    bottom, top = layer_charts.height(0), layer_charts.height(1)
    for position, layer in enumerate(layers):
        x = at((position + 0.5) / len(layers))
        for part, peak in layer.peaks.items():
            hint, y = tag("title", _hint(layer, part, peak)), layer_charts.height(scale(peak.value))
            shapes.append(tag(f"line.stem.{part}", x1=x, x2=x, y1=y, y2=bottom))
            shapes.append(tag(f"circle.{part}", hint, cx=x, cy=y, r=radius))
        if any((layer.name, part) in spoiled for part in _PARTS):
            shapes.append(tag("circle.nan", tag("title", layer.name), cx=x, cy=top, r=radius))
    order = f"{len(layers):,} layers, in the order that they ran"
    return layer_charts.overview("Magnitude by layer", scale.ticks(7), shapes, order)


def history_plots(history: History) -> Html:
    """Draw the results before the failure, one small plot for each."""
    series, grew = history.series(), [growth.name for growth in history.growth]
    scalars = {name: None for point in history.points for name in point.scalars}
    names = [name for name in dict.fromkeys([*grew, *scalars, *series]) if name in series]
    titles = {name: name if name in scalars else f"largest in {name}" for name in names}
    end = history.unit, history.failed_at
    figures = (_plot(titles[n], series[n], *end, n in grew) for n in names[:_MOST_PLOTS])
    words = (tag("p", line) for _, lines in history.rows() for line in lines)
    return section("History", words, tag("div.history", figures))


def divergence_plots(divergence: Divergence) -> Html | None:
    """Draw the loss, the gradient norm and the learning rate, and mark where the climb began."""
    figures, steps = [], divergence.steps
    for name in ("loss", "gradient_norm", "learning_rate"):
        series = [(s.step, value) for s in steps if (value := getattr(s, name)) is not None]
        if series:
            end = steps[-1].step + (steps[-1].loss is not None)
            title, grew = name.replace("_", " "), name != "learning_rate"
            figures.append(_plot(title, series, "step", end, grew, divergence.since))
    words = tag("p.dim", f"The first line marks step {divergence.since:,}, the first off course.")
    return section("Divergence", words, tag("div.history", figures)) if figures else None


def _plot(
    title: str, series: Series, unit: str, end: int, grew: bool, since: int | None = None
) -> Html:
    values = [value for _, value in series]
    low, high = min(values), max(values)
    is_log = low > 0 and high / 100 > low
    scaled = [math.log10(value) if is_log else value / 2 for value in values]  # /2: no overflow
    least, span = min(scaled), max(scaled) - min(scaled)
    first, room = series[0][0], _PLOT_HEIGHT - 2 * _MARGIN
    points = [
        (
            (step - first) / max(end - first, 1),
            round(_MARGIN + room * (1 - (y - least) / span if span else 0.5), 1),
        )
        for (step, _), y in zip(series, scaled, strict=True)
    ]
    kind = "inf" if grew else "activation"
    line = tag(f"polyline.{kind}", points=" ".join(f"{x:.4f},{y}" for x, y in points))
    shapes = [
        tag("svg", line, viewBox=f"0 0 1 {_PLOT_HEIGHT}", preserveAspectRatio="none"),
        tag(f"circle.{kind}", cx=at(points[-1][0]), cy=points[-1][1], r=3),
        tag("line.limit.nan", x1="100%", x2="100%", y1=0, y2=_PLOT_HEIGHT),
    ]
    if since is not None and since >= first:
        x = at((since - first) / max(end - first, 1))
        shapes.append(tag("line.limit.inf", x1=x, x2=x, y1=0, y2=_PLOT_HEIGHT))
    extent = f"{magnitude(low)} to {magnitude(high)}{', log scale' if is_log else ''}"
    ends = f"{unit} {first:,}", f"fails at {end:,}"
    return tag(
        "figure",
        tag("figcaption", tag("code", title), tag("small", extent)),
        tag("svg.wide", shapes, height=_PLOT_HEIGHT, role="img", aria_label=f"{title}: {extent}"),
        tag("div.ends", (tag("small", end) for end in ends)),
    )


def element_maps(found: Sequence[ElementMap]) -> Html | None:
    """Draw the maps, with one legend."""
    if not found:
        return None
    kinds = enumerate(CELL_KINDS.items())
    entries = [(_CLASSES[k], name) for i, (k, name) in kinds if any(m.counts[i] for m in found)]
    entries.append(("blank", "finite"))
    if any(cell.islower() for one in found for row in one.cells for cell in row):
        entries.append(("nan.some", "pale: only part of the cell"))
    if any(one.marked for one in found):
        entries.append(("marked", "the element named above"))
    return section("Bad elements", tag("div.maps", map(_map, found)), legend(entries))


def _map(one: ElementMap) -> Html:
    rows, columns = len(one.cells), len(one.cells[0])
    width, height = min(columns * _LARGEST_CELL, _MAP_WIDTH), min(rows * _LARGEST_CELL, _MAP_HEIGHT)
    shapes = [tag("rect.blank", width=columns, height=rows), *_runs(one)]
    lines = [f"M{x} 0v{rows}" for x in range(1, columns) if width >= 6 * columns]
    lines += [f"M0 {y}h{columns}" for y in range(1, rows) if height >= 6 * rows]
    shapes.append(tag("path.gaps", d="".join(lines)))
    if one.marked is not None:
        shapes.append(_ring(one.marked, _RING * columns / width, _RING * rows / height))
    counts = [f"{n:,} {kind}" for n, kind in zip(one.counts, CELL_KINDS.values(), strict=True) if n]
    summary = f"{', '.join(counts)} in {one.dtype} {list(one.shape)}"
    size = {"viewBox": f"0 0 {columns} {rows}", "width": str(width), "height": str(height)}
    drawing = tag("svg", shapes, preserveAspectRatio="none", role="img", aria_label=summary, **size)
    caption = tag("figcaption", tag("code", one.name), tag("small", summary))
    return tag("figure", caption, drawing, tag("small", _axes(one)))


def _ring(cell: tuple[int, int], across: float, down: float) -> Html:
    """Draw a ring outside a cell, which may be thinner than the line."""
    x, y = f"{cell[1] - across:.2f}", f"{cell[0] - down:.2f}"
    return tag("rect.marked", x=x, y=y, width=f"{1 + 2 * across:.2f}", height=f"{1 + 2 * down:.2f}")


def _runs(one: ElementMap) -> Iterator[Html]:
    for y, row in enumerate(one.cells):
        for cell, run in itertools.groupby(enumerate(row), lambda pair: pair[1]):
            if cell != FINITE:
                (x, _), *rest = run
                kind = f"{_CLASSES[cell.lower()]}.{'some' if cell.islower() else ''}"
                yield tag(f"rect.{kind}", x=x, y=y, width=1 + len(rest), height=1)


def _axes(one: ElementMap) -> str:
    last = axis_across(one.shape)
    down = "" if not last else "Axis 0 down, " if last == 1 else f"Axes 0 to {last - 1} down, "
    text = f"{down}{'axis' if down else 'Axis'} {last} across."
    each = math.prod(one.cell_size)
    return text if each == 1 else f"{text} A cell is {counted(each, 'element')}."

"""The chart of a comparison: each layer's error against the reference."""

import math
from collections.abc import Iterator, Sequence

from mlxnan.report.page import layer_charts
from mlxnan.report.page.markup import Html, at, legend, section, tag
from mlxnan.report.sections.comparison import Comparison, LayerError, share

_MOST_BARS = 16
_LOWEST = -8  # the power of ten under which float32 has nothing to tell


class _Scale:
    """Maps an error to 0..1 by its logarithm. An error that is no number is at 1."""

    def __init__(self, layers: Sequence[LayerError]) -> None:
        errors = [x for layer in layers for x in (layer.own, layer.total, layer.tolerance) if x]
        powers = [math.log10(error) for error in errors] or [0.0]
        self.low = max(math.floor(min(powers)), _LOWEST)
        self.high = max(math.ceil(max(powers)), self.low + 1)

    def __call__(self, error: float | None) -> float:
        if error is None:
            return 1.0
        return max(math.log10(error) - self.low, 0) / (self.high - self.low) if error else 0.0

    def ticks(self, most: int) -> Iterator[tuple[float, str]]:
        for power in range(self.high, self.low - 1, -math.ceil((self.high - self.low + 1) / most)):
            yield self(10.0**power), share(10.0**power)


def error_by_layer(comparison: Comparison) -> Html | None:
    """Draw all layers in order, and a bar for those that differ or have the largest error."""
    layers = comparison.layers
    if not layers:
        return None
    scale = _Scale(layers)
    entries = [
        ("activation", "own: given the reference's input"),
        ("gradient", "total: run by itself"),
        ("limit.half", "what rounding explains"),
    ]
    if any(layer.differs for layer in layers):
        entries.append(("nan", "differs"))
    if len(layers) <= _MOST_BARS:
        return section("Error by layer", _bars(comparison, layers, scale), legend(entries))
    worst = set(sorted(layers, key=lambda x: (not x.differs, -(x.own or 0)))[:_MOST_BARS])
    return section(
        "Error by layer",
        _overview(comparison, scale),
        legend(entries),
        _bars(comparison, [layer for layer in layers if layer in worst], scale),
        layer_charts.all_bars(layers, lambda some: _bars(comparison, some, scale)),
    )


def _tone(layer: LayerError) -> str:
    return "nan" if layer.differs else "activation"


def _bars(comparison: Comparison, layers: Sequence[LayerError], scale: _Scale) -> Html:
    ticks = (tick for tick in scale.ticks(5) if tick[0] < 1)
    bars = [layer_charts.bar_axis(ticks, ("own", "total"))]
    for layer in layers:
        own, limit = at(max(scale(layer.own), 0.004)), at(scale(layer.tolerance))
        shapes = [tag(f"rect.{_tone(layer)}", y=3.5, width=own, height=8, rx=2)]
        if layer.total is not None:
            total = at(max(scale(layer.total), 0.004))
            shapes.append(tag("rect.gradient", y=12.5, width=total, height=8, rx=2))
        shapes.append(tag("line.limit.half", x1=limit, x2=limit, y1=0, y2=24))
        values = (tag("code.value", share(error)) for error in (layer.own, layer.total))
        bars.append(layer_charts.bar_row(comparison.name(layer.module), shapes, values))
    return tag("div.bars.both", bars)


def _overview(comparison: Comparison, scale: _Scale) -> Html:
    def height(error: float | None) -> float:
        return layer_charts.height(scale(error))

    shapes, count = [], len(comparison.layers)
    radius = layer_charts.dot_radius(count)
    for i, layer in enumerate(comparison.layers):
        x, y = at((i + 0.5) / count), height(layer.tolerance)
        name = comparison.name(layer.module)
        hint = tag("title", f"{name}: own {share(layer.own)}, total {share(layer.total)}")
        shapes.append(tag("line.limit.half", x1=at(i / count), x2=at((i + 1) / count), y1=y, y2=y))
        if layer.total is not None:
            shapes.append(tag("circle.gradient", hint, cx=x, cy=height(layer.total), r=radius))
        size = 4 if layer.differs else radius
        shapes.append(tag(f"circle.{_tone(layer)}", hint, cx=x, cy=height(layer.own), r=size))
    order = f"{count:,} layers, in the order that they returned"
    return layer_charts.overview("Error by layer", scale.ticks(7), shapes, order)

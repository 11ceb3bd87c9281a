"""The chart of a comparison: each layer's error against the reference."""

import math
from collections.abc import Iterator, Sequence

from mlxnan.report.page.markup import Html, at, folded, legend, section, tag
from mlxnan.report.sections.comparison import Comparison, LayerError, share

_MOST_BARS, _MOST_FOLDED = 16, 2000
_HEIGHT, _TOP, _BOTTOM = 200, 6, 178  # of the overview, in pixels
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
    ]
    entries.append(("limit.half", "what rounding explains"))
    if any(layer.differs for layer in layers):
        entries.append(("nan", "differs"))
    if len(layers) <= _MOST_BARS:
        return section("Error by layer", _bars(comparison, layers, scale), legend(entries))
    worst = set(sorted(layers, key=lambda x: (not x.differs, -(x.own or 0)))[:_MOST_BARS])
    listed = "All" if len(layers) <= _MOST_FOLDED else f"The first {_MOST_FOLDED:,} of"
    return section(
        "Error by layer",
        _overview(comparison, scale),
        legend(entries),
        _bars(comparison, [layer for layer in layers if layer in worst], scale),
        folded(f"{listed} {len(layers):,} layers", _bars(comparison, layers[:_MOST_FOLDED], scale)),
    )


def _tone(layer: LayerError) -> str:
    return "nan" if layer.differs else "activation"


def _bars(comparison: Comparison, layers: Sequence[LayerError], scale: _Scale) -> Html:
    ticks = (
        tag("text", text, x=at(x), y=12, text_anchor="middle")
        for x, text in scale.ticks(5)
        if x < 1
    )
    heads = (tag("small.value", name) for name in ("own", "total"))
    bars = [tag("div.bar", tag("span"), tag("svg", ticks, height=16), heads)]
    for layer in layers:
        own, limit = at(max(scale(layer.own), 0.004)), at(scale(layer.tolerance))
        shapes = [tag(f"rect.{_tone(layer)}", y=3.5, width=own, height=8, rx=2)]
        if layer.total is not None:
            total = at(max(scale(layer.total), 0.004))
            shapes.append(tag("rect.gradient", y=12.5, width=total, height=8, rx=2))
        shapes.append(tag("line.limit.half", x1=limit, x2=limit, y1=0, y2=24))
        values = (tag("code.value", share(error)) for error in (layer.own, layer.total))
        drawing = tag("svg", shapes, height=24, aria_hidden="true")
        bars.append(tag("div.bar", tag("code", comparison.name(layer.module)), drawing, values))
    return tag("div.bars.both", bars)


def _overview(comparison: Comparison, scale: _Scale) -> Html:
    def height(position: float) -> float:
        return round(_BOTTOM - position * (_BOTTOM - _TOP), 1)

    shapes, count = [], len(comparison.layers)
    for position, text in scale.ticks(7):
        y = height(position)
        shapes.append(tag("line.grid", x1=0, x2="100%", y1=y, y2=y))
        shapes.append(tag("text", text, x=-6, y=y + 4, text_anchor="end"))
    radius = 3.5 if count < 100 else 2.2
    for i, layer in enumerate(comparison.layers):
        x, y = at((i + 0.5) / count), height(scale(layer.tolerance))
        words = (
            f"{comparison.name(layer.module)}: own {share(layer.own)}, total {share(layer.total)}"
        )
        hint = tag("title", words)
        shapes.append(tag("line.limit.half", x1=at(i / count), x2=at((i + 1) / count), y1=y, y2=y))
        if layer.total is not None:
            shapes.append(
                tag("circle.gradient", hint, cx=x, cy=height(scale(layer.total)), r=radius)
            )
        size = 4 if layer.differs else radius
        shapes.append(
            tag(f"circle.{_tone(layer)}", hint, cx=x, cy=height(scale(layer.own)), r=size)
        )
    order = f"{count:,} layers, in the order that they returned"
    shapes.append(tag("text", order, x="50%", y=_HEIGHT - 5, text_anchor="middle"))
    drawing = tag("svg.wide", shapes, height=_HEIGHT, role="img", aria_label="Error by layer")
    return tag("div.overview", drawing)

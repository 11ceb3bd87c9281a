"""Magnitude by layer, on a logarithmic axis that shows where the dtype ends."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from mlxnan.report.page.markup import Content, Html, at, folded, legend, tag
from mlxnan.report.sections.headroom import LIMITS, Layer, Part, Peak, magnitude, notable, percent

Spoiled = Collection[tuple[str, Part]]

_PARTS: tuple[Part, ...] = ("activation", "gradient")
_MOST_BARS, _MOST_FOLDED = 20, 2000
_MOST_DECADES = 12  # below float16's limit
_HEIGHT, _TOP, _BOTTOM = 200, 6, 178  # of the overview, in pixels


class _Scale:
    """From 0 to 1, which stands for Inf and NaN. A limit far past all values is not to scale."""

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
        return " (not to scale)" * (math.log10(limit) > self.high)

    def ticks(self, most: int) -> Iterator[tuple[float, str]]:
        step = math.ceil((self.high - self.low + 1) / most)
        for power in range(-(-self.low // step) * step, math.floor(self.high) + 1, step):
            yield self(10.0**power), f"{10.0**power:g}" if -2 <= power <= 3 else f"1e{power}"
        if self._is_broken:
            yield self._FAR, f"{max(self.limits.values()):.0e}".replace("+", "")


def chart(layers: Sequence[Layer], spoiled: Spoiled = (), named: Collection[str] = ()) -> Content:
    """Among many layers, those that are `named` get a bar before those that are only large."""
    scale = _Scale([peak for layer in layers for peak in layer.peaks.values()])
    spoiled = set(spoiled)
    key = _legend(layers, spoiled, scale)
    if len(layers) <= _MOST_BARS:
        return _bars(layers, spoiled, scale), key
    listed = "All" if len(layers) <= _MOST_FOLDED else f"The first {_MOST_FOLDED:,} of"
    rest = folded(f"{listed} {len(layers):,} layers", _bars(layers[:_MOST_FOLDED], spoiled, scale))
    return (
        _overview(layers, spoiled, scale),
        key,
        _bars(notable(layers, named), spoiled, scale),
        rest,
    )


def _legend(layers: Sequence[Layer], spoiled: Spoiled, scale: _Scale) -> Html:
    entries: list[tuple[str, str]] = []
    entries += [(p, f"largest {p}") for p in _PARTS if any(p in layer.peaks for layer in layers)]
    entries += [("nan", "holds Inf or NaN")] * bool(spoiled)
    entries += [
        (f"limit.{_line_style(name)}", f"{name} ends at {magnitude(limit)}" + scale.remark(limit))
        for name, limit in scale.limits.items()
    ]
    return legend(entries)


def _line_style(dtype: str) -> str:
    return "half" if dtype == "float16" else "wide"


def _bars(layers: Sequence[Layer], spoiled: Spoiled, scale: _Scale) -> Html:
    has_gradients = any(x.gradient or (x.name, "gradient") in spoiled for x in layers)
    parts = _PARTS[: 1 + has_gradients]
    ticks = (tag("text", text, x=at(x), y=12, text_anchor="middle") for x, text in scale.ticks(5))
    heads = (tag("small.value", part) for part in parts)
    axis = tag("div.bar", tag("span"), tag("svg", ticks, height=16), heads)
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
    drawing = tag("svg", shapes, height=24, aria_hidden="true")
    return tag("div.bar", tag("code", layer.name), drawing, values)


def _hint(layer: Layer, part: Part, peak: Peak) -> str:
    size = f"{magnitude(peak.value)}, {percent(peak.share)} of {peak.dtype}'s limit"
    return f"{layer.name}: {part} {size}, from {peak.where()}"


def _overview(layers: Sequence[Layer], spoiled: Spoiled, scale: _Scale) -> Html:
    shapes = []
    for share, text in scale.ticks(7):
        label = tag("text", text, x=-6, y=_height(share) + 4, text_anchor="end")
        shapes += [_across("grid", share), label]
    shapes += [_across(f"limit.{_line_style(n)}", scale(end)) for n, end in scale.limits.items()]
    radius = 3.5 if len(layers) < 100 else 2.2
    for position, layer in enumerate(layers):
        x = at((position + 0.5) / len(layers))
        for part, peak in layer.peaks.items():
            hint, y = tag("title", _hint(layer, part, peak)), _height(scale(peak.value))
            shapes.append(tag(f"line.stem.{part}", x1=x, x2=x, y1=y, y2=_BOTTOM))
            shapes.append(tag(f"circle.{part}", hint, cx=x, cy=y, r=radius))
        if any((layer.name, part) in spoiled for part in _PARTS):
            shapes.append(tag("circle.nan", tag("title", layer.name), cx=x, cy=_TOP, r=radius))
    order = f"{len(layers):,} layers, in the order that they ran"
    shapes.append(tag("text", order, x="50%", y=_HEIGHT - 5, text_anchor="middle"))
    drawing = tag("svg.wide", shapes, height=_HEIGHT, role="img", aria_label="Magnitude by layer")
    return tag("div.overview", drawing)


def _height(share: float) -> float:
    return round(_BOTTOM - share * (_BOTTOM - _TOP), 1)


def _across(kind: str, share: float) -> Html:
    return tag(f"line.{kind}", x1=0, x2="100%", y1=_height(share), y2=_height(share))

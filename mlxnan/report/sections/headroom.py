"""How far each layer's values are from the end of their dtype."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mlxnan.core.source import Frame
from mlxnan.report.model import Row, Section, json_fields
from mlxnan.report.words import at, counted, few, in_any_layer, location

LIMITS = {
    "float16": 65504.0,
    "bfloat16": 3.3895313892515355e38,
    "float32": 3.4028234663852886e38,
    "float64": 1.7976931348623157e308,
    "complex64": 3.4028234663852886e38,
}
FLOAT16_OVERFLOWS_AT = 65520.0  # what is smaller rounds to 65,504

Part = Literal["activation", "gradient"]

_LAYERS_SHOWN, _ALIKE_SHOWN = 8, 2
_OVERFLOWS_SHOWN = 5
_NAME_WIDTH = 30


@dataclass(frozen=True)
class Peak:
    """The largest finite magnitude among some arrays, and the op that gave it."""

    value: float
    dtype: str
    op: str
    frame: Frame | None
    stays_wide: bool = False  # a cast of the model to float16 would leave its dtype as it is

    @property
    def share(self) -> float:
        """The part of its dtype's range that it uses."""
        return self.value / LIMITS[self.dtype]

    @property
    def overflows_float16(self) -> bool:
        return not self.stays_wide and self.value >= FLOAT16_OVERFLOWS_AT

    @property
    def rank(self) -> tuple[bool, float]:
        """A key to sort by, so that what is float32 on purpose does not hide the rest."""
        return not self.stays_wide, self.value

    def where(self) -> str:
        """Return its op and line."""
        return self.op + at(self.frame)

    def as_json(self) -> dict[str, Any]:
        return json_fields(self, "value dtype limit op frame", limit=LIMITS[self.dtype])


@dataclass(frozen=True)
class Layer:
    """A module's own ops, or those of one line outside all modules."""

    name: str
    activation: Peak | None = None
    gradient: Peak | None = None

    @property
    def peaks(self) -> dict[Part, Peak]:
        both: dict[Part, Peak | None] = {"activation": self.activation, "gradient": self.gradient}
        return {part: peak for part, peak in both.items() if peak is not None}

    @property
    def largest(self) -> Peak:
        return max(self.peaks.values(), key=lambda peak: peak.rank)


@dataclass(frozen=True)
class MaskConstant:
    """A finite number that stands for infinity, and that float16 cannot hold."""

    value: float
    frame: Frame | None
    input: str | None = None

    def text(self) -> str:
        where = f"at {location(self.frame)}" if self.frame else f"in {self.input or 'an input'}"
        text = f"{self.value:.3g} {where} is {'-' if self.value < 0 else '+'}inf in float16"
        follows = abs(self.value) in LIMITS.values()
        return text + (", unless it follows the dtype." if follows else ".")


@dataclass(frozen=True)
class Headroom(Section):
    """The peaks of each layer, and what a cast to float16 would overflow."""

    json_field = "headroom"

    layers: tuple[Layer, ...]  # in the order that they ran
    overflows: tuple[tuple[str, Part], ...]  # of float16, in the order that they were computed
    inputs: tuple[tuple[str, float], ...]  # weights and data that float16 cannot hold
    masks: tuple[MaskConstant, ...]
    measured: int
    evaluations: int
    before_fault: bool = False  # the evaluation that failed is not among them

    def rows(self) -> Iterator[Row]:
        yield "Range", [self.coverage(), *self._table()]
        yield from self.verdicts()

    def short_rows(self) -> Iterator[Row]:
        yield from self.verdicts()
        yield "Range", [self.coverage(), *self._table()]

    def verdicts(self) -> Iterator[Row]:
        """Yield the rows that say what a cast to float16 would break."""
        inputs = [
            f"{n} holds {magnitude(x)}, which is infinite in float16." for n, x in self.inputs
        ]
        if lines := few(inputs) + (self._overflowing() if self.overflows else self._nearest()):
            yield "float16", lines
        if masks := few([mask.text() for mask in self.masks]):
            yield "Masks", [*masks, "mx.finfo(dtype).min is finite in every dtype."]

    def coverage(self) -> str:
        """Return a sentence on how much of the run was measured."""
        total = counted(self.evaluations, "evaluation")
        part = total if self.measured == self.evaluations else f"{self.measured:,} of {total}"
        when = " before the fault" if self.before_fault else ""
        return f"Measured {counted(len(self.layers), 'layer')} in {part}{when}."

    def _table(self) -> Iterator[str]:
        cells = [_cells(layer) for layer in notable(self.layers)]
        if not cells:
            return
        title = "layer" if len(cells) == len(self.layers) else "among the largest"
        heads = title, "activation", "gradient", "dtype", "used"
        columns = list(zip(heads, *cells, strict=True))
        if not any(layer.gradient for layer in self.layers):
            del columns[2]
        widths = [max(map(len, column)) for column in columns]
        for name, *rest in zip(*columns, strict=True):
            yield "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])

    def _overflowing(self) -> list[str]:
        layers = {layer.name: layer for layer in self.layers}
        count = counted(len(self.overflows), "layer")
        lines = []
        for name, part in self.overflows:
            peak = layers[name].peaks[part]
            gradient = "gradient " if part == "gradient" else ""
            lines.append(f"{name}: {gradient}{magnitude(peak.value)}, {peak.where()}")
        title = f"{count} would overflow float16, which ends at 65,504:"
        return [title, *few(lines, _OVERFLOWS_SHOWN)]

    def _nearest(self) -> list[str]:
        layer = max(self.layers, key=lambda layer: layer.largest.rank, default=None)
        if layer is None or layer.largest.stays_wide or self.inputs or self.before_fault:
            return []
        share = percent(layer.largest.value / LIMITS["float16"])
        verdict = "" if layer.largest.dtype == "float16" else "No layer would overflow. "
        return [f"{verdict}The nearest to 65,504 is {layer.name}, at {share}."]

    def as_json(self) -> dict[str, Any]:
        names = "evaluations measured layers float16_overflows inputs masks"
        overflows = [name for name, _ in self.overflows]
        inputs = [{"name": name, "value": value} for name, value in self.inputs]
        return json_fields(self, names, float16_overflows=overflows, inputs=inputs)


def notable(layers: Sequence[Layer], named: Iterable[str] = ()) -> list[Layer]:
    """Return the named layers and the largest, in their order.

    One large value often fills all later blocks, so layers that differ only in number take turns.
    """
    by_size = sorted((x for x in layers if x.peaks), key=lambda x: x.largest.rank, reverse=True)
    alike: Counter[str] = Counter()
    turn = {}
    for layer in by_size:
        family = in_any_layer(layer.name)
        turn[layer.name] = alike[family] // _ALIKE_SHOWN
        alike[family] += 1
    chosen = list(dict.fromkeys([*named, *sorted(turn, key=turn.__getitem__)]))[:_LAYERS_SHOWN]
    return [layer for layer in layers if layer.name in chosen]


def magnitude(value: float) -> str:
    """Return three digits, or the whole number where it is compared with 65,504."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def percent(share: float) -> str:
    """Return a share as a short percentage."""
    if share < 1e-4:
        return "<0.01%"
    return f"{share:.0%}" if share >= 0.1 else f"{share * 100:.2g}%"


def _cells(layer: Layer) -> tuple[str, ...]:
    name = layer.name if len(layer.name) <= _NAME_WIDTH else "..." + layer.name[3 - _NAME_WIDTH :]
    values = [magnitude(p.value) if p else "" for p in (layer.activation, layer.gradient)]
    return name, *values, layer.largest.dtype, percent(layer.largest.share)

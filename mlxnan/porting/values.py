"""Arrays of either framework in numpy, the error between two, and their layouts."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

Shape = tuple[int, ...]
Layout = Callable[[np.ndarray], np.ndarray]

RELATED = 0.5  # arrays with a larger error have little to do with each other
_MASKED = -6e4  # a mask may write any number below this for -inf
_BLOCK = 1 << 20  # elements that are widened to float64 at a time


@dataclass(frozen=True, eq=False)
class Value:
    """A copy of an array that a module took or gave."""

    name: str  # its keyword, key or field, if it has one
    data: np.ndarray
    dtype: str  # as it was in the model
    padding: np.ndarray | None = None  # true where it belongs to a token that is masked out

    @property
    def is_float(self) -> bool:
        return self.data.dtype.kind in "fc"

    @property
    def is_number(self) -> bool:
        """Whether it is one float, such as a loss."""
        return self.is_float and self.data.size == 1

    @property
    def is_mask(self) -> bool:
        """Whether it has two values at most. Each library writes its masks in its own way."""
        data = self.data
        return data.dtype == bool or bool(((data == data.min()) | (data == data.max())).all())


def error(got: np.ndarray, expected: np.ndarray) -> float:
    """Return the root mean square of the relative errors of the rows, or Inf if not finite.

    Each row counts alike, because a language model's first token can be a hundred times the size
    of the others. For integers it is the share that differ.
    """
    if expected.dtype.kind not in "fc":
        return float(np.mean(got != expected))
    width = expected.shape[-1] if expected.ndim else 1
    got, expected = got.reshape(-1, width), expected.reshape(-1, width)
    step = max(_BLOCK // width, 1)
    blocks = (_squares(got[i : i + step], expected[i : i + step]) for i in range(0, len(got), step))
    gaps, sizes = map(np.concatenate, zip(*blocks, strict=True))
    if not np.isfinite(gaps).all():
        return math.inf
    # A row near 0 is measured against the usual row.
    floor = max(np.median(sizes), 1e-4 * sizes.mean()) or gaps.mean()
    return math.sqrt(np.mean(gaps / np.maximum(sizes, floor))) if floor else 0.0


def _squares(got: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    wide = np.result_type(got, expected, np.float64)
    with np.errstate(all="ignore"):
        gap, size = np.abs(got.astype(wide) - expected), np.abs(expected.astype(wide))
        if not size.max() < -_MASKED:
            same = (got == expected) | (np.isnan(got) & np.isnan(expected))
            same |= (got.real < _MASKED) & (expected.real < _MASKED)
            # A mask's size would hide the error of the rest of its row.
            gap[same], size[(same & (size >= -_MASKED)) | ~np.isfinite(size)] = 0, 0
        return np.square(gap).sum(-1), np.square(size).sum(-1)


def as_is(data: np.ndarray) -> np.ndarray:
    return data


def channels_last(data: np.ndarray) -> np.ndarray:
    return np.moveaxis(data, 1, -1) if data.ndim > 2 else data


def channels_first(data: np.ndarray) -> np.ndarray:
    return np.moveaxis(data, -1, 1) if data.ndim > 3 else data


def _heads_first(data: np.ndarray) -> np.ndarray:
    return data.swapaxes(1, 2) if data.ndim == 4 else data


def _sequence_first(data: np.ndarray) -> np.ndarray:
    return data.swapaxes(0, 1) if data.ndim == 3 else data


_LAYOUTS: tuple[Layout, ...] = as_is, channels_last, channels_first, _heads_first, _sequence_first


@dataclass(frozen=True, eq=False)
class Match:
    """A value of the reference, laid out as one of the port is."""

    source: Value
    layout: Layout
    expected: np.ndarray
    padding: np.ndarray | None
    error: float


def match(
    got: Value, candidates: Sequence[Value], usual: Layout = as_is, reshapes: bool = True
) -> Match | None:
    """Return the candidate and layout nearest to `got`. If none is near, the first that fits."""
    found = []
    for source in candidates:
        if source.is_float != got.is_float or source.data.size != got.data.size:
            continue
        for layout in _fitting(source.data, got.data.shape, usual, reshapes):
            expected = layout(source.data).reshape(got.data.shape)
            data, padding = got.data, None
            if source.padding is not None:
                padding = layout(source.padding).reshape(data.shape)
                data = np.where(padding, expected, data)
            found.append(Match(source, layout, expected, padding, error(data, expected)))
    named = [each for each in found if got.name and each.source.name == got.name]
    best = min(found, key=lambda each: each.error, default=None)
    return best if best is None or best.error < RELATED else (named or found)[0]


def _fitting(data: np.ndarray, shape: Shape, usual: Layout, reshapes: bool) -> Iterator[Layout]:
    """Yield the layouts that give `shape`, or else those that give it with a reshape."""
    layouts = [x for x in dict.fromkeys((usual, *_LAYOUTS)) if x is as_is or x(data) is not data]
    exact = [x for x in layouts if _squeezed(x(data).shape) == _squeezed(shape)]
    if exact or not reshapes:
        yield from exact
    else:
        yield from sorted(layouts, key=lambda x: x(data).shape[-1:] != shape[-1:])


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def in_order(values: Sequence[Value]) -> list[Value]:
    """Sort the indices and scores of a top-k, which each library returns in its own order."""
    floats = {value.data.shape for value in values if value.is_float}
    indices = {x.data.shape for x in values if not x.is_float and x.data.ndim and not x.is_mask}
    both = floats & indices
    return [replace(x, data=np.sort(x.data)) if x.data.shape in both else x for x in values]

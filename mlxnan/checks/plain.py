"""The plain path: ordinary MLX ops. It serves other devices and is the kernels' reference."""

import math
from collections.abc import Sequence

import mlx.core as mx

from mlxnan.checks import cpu
from mlxnan.checks.blocks import Statistics, Tally, blocks, summarize
from mlxnan.checks.dtypes import FORMATS

BLOCK = 1 << 24


def nonfinite(arrays: Sequence[mx.array]) -> list[bool]:
    """Do `cpu.nonfinite` with MLX ops."""
    verdicts = [_finite_blocks(array) for array in arrays]
    mx.eval(verdicts)
    return [not all(verdict) for verdict in verdicts]


def lazy_flags(arrays: Sequence[mx.array]) -> list[mx.array]:
    """Do `metal.lazy_flags` with MLX ops."""
    return [~mx.stack([verdict for array in arrays for verdict in _finite_blocks(array)])]


def statistics_of_each(arrays: Sequence[mx.array]) -> list[Statistics]:
    """Do `cpu.statistics_of_each` with MLX ops."""
    return list(map(_statistics, arrays))


def _statistics(array: mx.array) -> Statistics:
    if array.dtype == mx.float64:  # no GPU has it
        return cpu.statistics(array)
    return summarize(array, BLOCK, _tally if array.dtype in FORMATS else _integer_tally)


def _parts(block: mx.array) -> mx.array:
    """A row for each part of the elements: one row if they are real, two if complex."""
    flat = block.reshape(-1)
    return mx.stack([mx.real(flat), mx.imag(flat)]) if block.dtype == mx.complex64 else flat[None]


def _finite_blocks(array: mx.array) -> list[mx.array]:
    if array.dtype not in FORMATS:
        return []
    if array.dtype == mx.float64:
        return [mx.array(cpu.nonfinite([array]) == [False])]
    return [mx.isfinite(_parts(block)).all() for _, block in blocks(array, BLOCK)]


def _integer_tally(block: mx.array) -> Tally:
    if block.itemsize < 4:  # MLX 0.26.2 compares these as unsigned
        block = block.astype(mx.int32)
    return Tally(finite_range=(int(block.min().item()), int(block.max().item())))


def _tally(block: mx.array) -> Tally:
    parts = _parts(block)
    finite = mx.isfinite(parts).all(axis=0)
    nan = mx.isnan(parts).any(axis=0)
    posinf = mx.isposinf(parts).any(axis=0) & ~nan
    counts = mx.stack([nan.sum(), posinf.sum(), (~finite & ~nan & ~posinf).sum()])
    least = mx.where(finite, parts, math.inf).min()
    greatest = mx.where(finite, parts, -math.inf).max()
    mx.eval(counts, least, greatest)
    nans, posinfs, neginfs = counts.tolist()
    finite_range = (least.item(), greatest.item()) if least.item() < math.inf else None
    first_bad = int((~finite).argmax().item()) if nans or posinfs or neginfs else None
    return Tally(nans, posinfs, neginfs, first_bad, finite_range)

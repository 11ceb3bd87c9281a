"""The CPU path: integer maxima over numpy views of MLX's own memory.

Seen as a signed integer, the largest value of an array is its largest positive float or NaN. Seen
as unsigned, it is the most negative one. So two maxima tell whether all of it is finite, with no
temporary and no half-precision arithmetic.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxnan.checks.blocks import Statistics, Tally, summarize
from mlxnan.checks.dtypes import FLOAT32, FORMATS, Format

# Up to this size, copying an array next to others costs less than calling numpy on it.
GATHER_BYTES = 1 << 15
# Up to this size argmax beats max, which reads faster but takes a microsecond longer to start.
ARGMAX_BYTES = 1 << 17
# The second maximum over a chunk of this size is served by the cache.
CHUNK_BYTES = 1 << 21
BLOCK = 1 << 18

_maximum = np.maximum.reduce


def nonfinite(arrays: Sequence[mx.array]) -> list[bool]:
    """Return for each array whether it holds a NaN or an Inf."""
    if all_finite(arrays):
        return [False] * len(arrays)
    return [not all_finite([array]) for array in arrays]


def statistics_of_each(arrays: Sequence[mx.array]) -> list[Statistics]:
    """Return the `statistics` of each array."""
    return list(map(statistics, arrays))


def statistics(array: mx.array) -> Statistics:
    """Return an array's statistics, reading each broadcast value once."""
    if not array.size:
        return Statistics(0, 0, 0, 0, None, None, None)
    values, form = stored_values(array), FORMATS.get(array.dtype)
    found = summarize(values, BLOCK, lambda b: _tally(b, form) if form else _integer_tally(b))
    repeats = array.size // values.size
    nan, posinf, neginf = (count * repeats for count in (found.nan, found.posinf, found.neginf))
    return replace(found, size=array.size, nan=nan, posinf=posinf, neginf=neginf)


def all_finite(arrays: Sequence[mx.array]) -> bool:
    """Return whether all are finite. It is a guard's hot path, so a small array costs no call."""
    gathered: dict[Format, list[memoryview]] = {}
    for array in arrays:
        view = memoryview(array)
        # MLX makes a new object for each `.dtype`, so the common case avoids asking.
        form = FLOAT32 if view.format == "f" else FORMATS.get(array.dtype)
        if form is None:
            continue
        if not view.c_contiguous:
            if array.size and not _bits_finite(_parts(stored_values(array), form), form):
                return False
        elif view.nbytes > GATHER_BYTES:
            if not _buffer_finite(view, form):
                return False
        elif form in gathered:
            gathered[form].append(view)
        else:
            gathered[form] = [view]
    for form, views in gathered.items():
        # Not `bytes`, because argmax copies a buffer that is read-only.
        joined = bytearray().join(views)
        if form is FLOAT32 and len(joined) <= GATHER_BYTES:
            # After an evaluation numpy's code is out of the cache, and this takes less time.
            highest = joined[3::4]  # the sign and seven bits of the exponent
            if 0x7F not in highest and 0xFF not in highest:
                continue
        if not _buffer_finite(joined, form):
            return False
    return True


def _buffer_finite(buffer: bytearray | memoryview, form: Format) -> bool:
    bits = np.frombuffer(buffer, form.unsigned)
    if 0 < bits.nbytes <= ARGMAX_BYTES:
        signed = bits.view(form.signed)
        least: int = bits.item(bits.argmax())
        greatest: int = signed.item(signed.argmax())
        return least < form.sign + form.infinity and greatest < form.infinity
    step = CHUNK_BYTES // bits.itemsize
    return all(_bits_finite(bits[i : i + step], form) for i in range(0, bits.size, step))


def _bits_finite(bits: NDArray[Any], form: Format) -> bool:
    return (
        int(_maximum(bits, None)) < form.sign + form.infinity
        and int(_maximum(bits.view(form.signed), None)) < form.infinity
    )


def stored_values(array: mx.array) -> NDArray[Any]:
    """Return a numpy view of `array` with each broadcast axis cut to length one."""
    if array.dtype == mx.bfloat16:
        array = array.view(mx.uint16, stream=mx.cpu)  # numpy refuses a bfloat16 buffer
    values = np.asarray(array)
    cuts = [slice(None) if stride else slice(1) for stride in values.strides]
    return values[(*cuts, ...)]


def _parts(values: NDArray[Any], form: Format) -> NDArray[Any]:
    """The bits of `values`, on a new last axis: one part if real, two if complex."""
    return values[..., None].view(form.unsigned)


def _integer_tally(block: NDArray[Any]) -> Tally:
    return Tally(finite_range=(int(block.min()), int(block.max())))


def _tally(block: NDArray[Any], form: Format) -> Tally:
    bits = _parts(block, form)
    if _bits_finite(bits, form):
        return Tally(finite_range=_range(bits, form))
    bits = bits.reshape(block.size, -1)
    magnitude = bits & (form.sign - 1)
    if magnitude.min() > form.infinity:  # as most arrays are after a fault
        return Tally(nan=block.size, first_bad=0)
    nan = _either_part(magnitude > form.infinity)
    bad = _either_part(magnitude >= form.infinity)
    posinf = _either_part(bits == form.infinity) & ~nan
    nans, posinfs, bads = (int(np.count_nonzero(mask)) for mask in (nan, posinf, bad))
    finite_range = _range(bits.compress(~bad, axis=0), form) if bads < block.size else None
    return Tally(nans, posinfs, bads - nans - posinfs, int(bad.argmax()), finite_range)


def _either_part(mask: NDArray[Any]) -> NDArray[Any]:
    # Many times faster than `any` over so short an axis.
    either: NDArray[Any] = mask[:, 0] | mask[:, -1]
    return either


def _range(bits: NDArray[Any], form: Format) -> tuple[float, float]:
    """The least and the greatest of finite values."""
    least, greatest = int(bits.max()), int(bits.view(form.signed).max())
    # Where all have one sign, the other end of the range is the value nearest to zero.
    if least < form.sign:
        least = int(bits.min())
    elif greatest < 0:
        greatest = int(bits.min())
    return form.value(least), form.value(greatest)

"""The Metal path: what each kernel is given, and what its output means.

A kernel's output starts as zeros and is only added to or raised, so every field is coded with
zero as "nothing seen". Small arrays, empty arrays and 32-bit limits are dealt with here.
"""

from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import Any

import mlx.core as mx

from mlxnan.checks import cpu
from mlxnan.checks.blocks import Statistics, Tally, add_up, blocks
from mlxnan.checks.dtypes import FORMATS, Format, dtype_name

FLOAT_DTYPES = (mx.float32, mx.float16, mx.bfloat16, mx.complex64)
# MLX copies a strided input before a launch, once for each slot that it is in.
BLOCK = 1 << 24

_LEAST_SIZE = 8  # see `_as_input`
_ALL_BITS = 0xFFFF_FFFF
_TOP_BIT = 0x8000_0000

# Metal has 31 buffer slots, and MLX does not check that a custom kernel fits them.
FLAG_SLOTS = 24
GROUP_SIZE = 256
MAX_GROUPS = 1024
VALUES_PER_THREAD = 16

# For each kernel, the names of its inputs and the length of its output.
_SIGNATURES = {
    "flags": ([*(f"values{slot}" for slot in range(FLAG_SLOTS)), "counts"], FLAG_SLOTS),
    "statistics": (["values", "counts"], 6),
}


def nonfinite(arrays: Sequence[mx.array]) -> list[bool]:
    """Do `cpu.nonfinite` on the GPU, with one wait for all the arrays."""
    flags = [False] * len(arrays)
    suited = {}
    for owner, array in enumerate(arrays):
        if suits_kernels(array):
            suited[owner] = array
        elif array.dtype in FORMATS:
            (flags[owner],) = cpu.nonfinite([array])
    batches = _batches(suited)
    outputs = [_launch_flags([block for _, block in batch]) for batch in batches]
    mx.eval(outputs)  # one wait for the GPU, however many launches there are
    for batch, output in zip(batches, outputs, strict=True):
        for (owner, _), flag in zip(batch, output.tolist(), strict=False):
            flags[owner] |= bool(flag)
    return flags


def lazy_flags(arrays: Sequence[mx.array]) -> list[mx.array]:
    """Return lazy arrays that are all 0 if `arrays` are finite, which must suit the kernels."""
    batches = _batches(dict(enumerate(arrays)))
    return [_launch_flags([block for _, block in batch]) for batch in batches]


def _batches(arrays: dict[int, mx.array]) -> list[list[tuple[int, mx.array]]]:
    """Return the blocks of each launch, with the keys of their arrays."""
    groups: dict[mx.Dtype, list[tuple[int, mx.array]]] = {dtype: [] for dtype in FLOAT_DTYPES}
    for owner, array in arrays.items():
        groups[array.dtype].extend((owner, block) for _, block in blocks(array, BLOCK))
    return [
        group[start : start + FLAG_SLOTS]
        for group in groups.values()
        for start in range(0, len(group), FLAG_SLOTS)
    ]


def statistics_of_each(arrays: Sequence[mx.array]) -> list[Statistics]:
    """Do `cpu.statistics_of_each` on the GPU, with one wait for all the arrays."""
    outputs = [
        {at: _launch_statistics(block) for at, block in blocks(array, BLOCK)}
        if suits_kernels(array)
        else None
        for array in arrays
    ]
    mx.eval([list(own.values()) for own in outputs if own])
    return [
        cpu.statistics(array)
        if own is None
        else add_up({at: _tally(x, array.dtype) for at, x in own.items()}, array.shape)
        for array, own in zip(arrays, outputs, strict=True)
    ]


def suits_kernels(array: mx.array) -> bool:
    """Return False for what is no float of Metal's, and for a broadcast, which MLX would expand."""
    return array.dtype in FLOAT_DTYPES and not _is_broadcast(array)


def _is_broadcast(array: mx.array) -> bool:
    view = memoryview(array)
    return not view.c_contiguous and 0 in (
        stride for stride, length in zip(view.strides or (), array.shape, strict=True) if length > 1
    )


def _launch_flags(batch: list[mx.array]) -> mx.array:
    inputs, sizes = [_as_input(block) for block in batch], [block.size for block in batch]
    # Spare slots get a count of zero, so that one kernel serves any number of arrays.
    spare = FLAG_SLOTS - len(batch)
    inputs += [mx.zeros(_LEAST_SIZE, batch[0].dtype)] * spare
    return _launch("flags", [*inputs, _counts(sizes + [0] * spare)], max(sizes))


def _launch_statistics(block: mx.array) -> mx.array:
    return _launch("statistics", [_as_input(block), _counts([block.size])], block.size)


def _tally(output: mx.array, dtype: mx.Dtype) -> Tally:
    nan, posinf, neginf, inverted_first, inverted_least, greatest = output.tolist()
    form = FORMATS[dtype]
    ends = _value(inverted_least ^ _ALL_BITS, form), _value(greatest, form)
    first_bad = inverted_first ^ _ALL_BITS if inverted_first else None
    return Tally(nan, posinf, neginf, first_bad, ends if greatest else None)


def _as_input(block: mx.array) -> mx.array:
    """`block`, padded if it is small. The kernels stop at the count and never read the padding.

    MLX passes fewer than 8 elements in another address space, and would build a new kernel, which
    the self-check has not seen, for each mix of small and large inputs.
    """
    block = mx.stop_gradient(block)
    if block.size >= _LEAST_SIZE:
        return block
    return mx.concatenate([block.reshape(-1), mx.zeros(_LEAST_SIZE, block.dtype)])


def _counts(sizes: list[int]) -> mx.array:
    return mx.array(sizes, mx.uint32)


def _value(key: int, form: Format) -> float:
    """Undo `mlxnan_key`, and the shift that puts a 16-bit float's sign in the top bit."""
    bits = key ^ (_TOP_BIT if key & _TOP_BIT else _ALL_BITS)
    return form.value(bits >> (32 - 8 * form.unsigned.itemsize))


def _launch(name: str, inputs: list[mx.array], size: int) -> mx.array:
    """Return a kernel's lazy output. Its longest loop covers `size` elements, at least one."""
    groups = min(MAX_GROUPS, -(-size // (GROUP_SIZE * VALUES_PER_THREAD)))
    (output,) = kernel(name, inputs[0].dtype)(
        inputs=inputs,
        grid=(groups * GROUP_SIZE, 1, 1),
        threadgroup=(GROUP_SIZE, 1, 1),
        output_shapes=[(_SIGNATURES[name][1],)],
        output_dtypes=[mx.uint32],
        init_value=0,
    )
    return output


@cache
def kernel(name: str, dtype: mx.Dtype) -> Any:
    """Build one of the kernels for one dtype."""
    headers = [f"{dtype_name(dtype)}.h", "classify.h"]
    return mx.fast.metal_kernel(
        # Before 0.32, MLX confuses two kernels that share a name but not their dtypes.
        name=f"mlxnan_{name}_{dtype_name(dtype)}",
        input_names=_SIGNATURES[name][0],
        output_names=["result"],
        header="".join(read_source(header) for header in headers),
        source=read_source(f"{name}.metal"),
        atomic_outputs=True,
    )


def read_source(file: str) -> str:
    """Return the text of a file in `kernels/`."""
    return (resources.files("mlxnan.checks") / "kernels" / file).read_text(encoding="ascii")

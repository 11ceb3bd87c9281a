"""The tensors of a safetensors file.

`mx.load` gives float8 as uint8, which hides its NaN, and refuses a whole file for one float64. In
MLX 0.31 it also reads a truncated file without an error.
"""

import json
import math
from pathlib import Path
from typing import Any

from mlxnan.scanning import tensors
from mlxnan.scanning.tensors import Encoding, Skipped, Tensor, Unreadable, require_bytes, stored_at

_LONGEST_HEADER = 100_000_000  # the format's own limit
_ENCODINGS = {
    "BOOL": Encoding("bool", "?"),
    **{f"I{8 * n}": Encoding(f"int{8 * n}", f"<i{n}") for n in (1, 2, 4, 8)},
    **{f"U{8 * n}": Encoding(f"uint{8 * n}", f"<u{n}") for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": Encoding(f"float{8 * n}", f"<f{n}") for n in (2, 4, 8)},
    "C64": Encoding("complex64", "<c8"),
    "BF16": Encoding("bfloat16", "<u2", tensors.bfloat16),
    "F8_E4M3": Encoding("float8_e4m3", "u1", tensors.E4M3.take),
    "F8_E5M2": Encoding("float8_e5m2", "u1", tensors.E5M2.take),
    "F8_E8M0": Encoding("float8_e8m0", "u1", tensors.E8M0.take),
    "F8_E4M3FNUZ": Encoding("float8_e4m3fnuz", "u1", tensors.E4M3_FNUZ.take),
    "F8_E5M2FNUZ": Encoding("float8_e5m2fnuz", "u1", tensors.E5M2_FNUZ.take),
    "F4": Encoding("float4_e2m1", "u1", tensors.float4_pairs, block=2),
}


def contents(path: Path) -> list[Tensor | Skipped]:
    """List a file's tensors, from its header. Raises `Unreadable`."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _LONGEST_HEADER:
            raise Unreadable("not a safetensors file")
        require_bytes(path, 8 + length, "the header")
        text = file.read(length)
    try:
        header = json.loads(text)
        names = sorted(header.keys() - {"__metadata__"})
        names.sort(key=lambda name: header[name]["data_offsets"])
        return [_tensor(path, 8 + length, name, header[name]) for name in names]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Unreadable("its safetensors header is damaged") from error


def _tensor(path: Path, data_start: int, name: str, entry: dict[str, Any]) -> Tensor | Skipped:
    shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
        raise ValueError(name)
    how = _ENCODINGS.get(entry["dtype"])
    if how is None:
        require_bytes(path, data_start + end, name)
        return Skipped(name, f"unknown dtype {entry['dtype']}")
    if end - start != how.nbytes(math.prod(shape)):
        raise Unreadable(f"{name} has {end - start:,} bytes, wrong for {how.name} {list(shape)}")
    return stored_at(path, data_start + start, name, shape, how)

"""The tensors of a GGUF file.

`mx.load` holds every tensor at once, casts most types to float16, which makes Inf of large values,
and in MLX 0.31 crashes on a truncated file.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import IO

from mlxnan.scanning.gguf_types import DECODED, SCALES_ONLY
from mlxnan.scanning.tensors import Skipped, Tensor, Unreadable, require_bytes, stored_at

_STRING, _ARRAY = 8, 9
_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_USUAL_ALIGNMENT = 32


class _Header:
    """Reads the fields of a header in turn, and never past the end of the file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._left = file, os.fstat(file.fileno()).st_size

    def take(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0:
            raise Unreadable("truncated in its header")
        return self._file.read(count)

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def string(self) -> bytes:
        return self.take(self.integer(8))

    def value(self, kind: int) -> bytes:
        """The bytes of a number. Other values are only passed over."""
        if kind in _SCALAR_BYTES:
            return self.take(_SCALAR_BYTES[kind])
        if kind == _STRING:
            self.string()
        elif kind == _ARRAY:
            item_kind, count = self.integer(4), self.integer(8)
            for _ in range(count):
                self.value(item_kind)
        else:
            raise Unreadable(f"its header has a value of the unknown type {kind}")
        return b""

    def entry(self) -> tuple[str, tuple[int, ...], int, int]:
        """A tensor's name, row-major shape, type and offset."""
        name = self.string().decode(errors="backslashreplace")
        innermost_first = [self.integer(8) for _ in range(self.integer(4))]
        return name, tuple(reversed(innermost_first)), self.integer(4), self.integer(8)


def contents(path: Path) -> list[Tensor | Skipped]:
    with path.open("rb") as file:
        header = _Header(file)
        if header.take(4) != b"GGUF":
            raise Unreadable("not a GGUF file")
        if header.integer(4) not in (2, 3):
            raise Unreadable("not little-endian GGUF of version 2 or 3")
        tensors, keys = header.integer(8), header.integer(8)
        metadata = {header.string(): header.value(header.integer(4)) for _ in range(keys)}
        entries = [header.entry() for _ in range(tensors)]
        end = file.tell()
    alignment = int.from_bytes(metadata.get(b"general.alignment", b""), "little")
    start = end + -end % (alignment or _USUAL_ALIGNMENT)
    return [_tensor(path, name, shape, kind, start + at) for name, shape, kind, at in entries]


def _tensor(path: Path, name: str, shape: tuple[int, ...], kind: int, at: int) -> Tensor | Skipped:
    how = DECODED.get(kind) or SCALES_ONLY.get(kind)
    if how is None:
        require_bytes(path, at, f"the data before {name}")
        return Skipped(name, f"unknown GGUF type {kind}")
    if (shape[-1] if shape else 1) % how.block:
        raise Unreadable(f"{name} has the shape {list(shape)}, which {how.name} cannot store")
    tensor = stored_at(path, at, name, shape, how)
    if kind in DECODED:
        return tensor
    return replace(
        tensor,
        dtype=f"{how.name} scales",
        shape=(*shape[:-1], shape[-1] // how.block),
        read=lambda length: tensor.read(length * how.block),
        caveat="only the scale of each block was checked",
    )

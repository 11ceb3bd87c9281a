"""Scans files, one tensor after another."""

import re
from collections import ChainMap
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from mlxnan.scanning import gguf_file, numpy_file, safetensors_file
from mlxnan.scanning.in_memory import measure_runs
from mlxnan.scanning.listing import SUFFIXES
from mlxnan.scanning.quantized import Config, as_computed
from mlxnan.scanning.results import ArrayScan
from mlxnan.scanning.tensors import RUN, Skipped, Tensor, Unreadable

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Scanned:
    """The result for one tensor of a file."""

    name: str
    array: ArrayScan
    caveat: str | None


class FileScanner:
    """Scans files. It remembers the last set of shards, since scales may be in another of them."""

    def __init__(self) -> None:
        self._family: tuple[Path, str] | None = None
        self._relatives: dict[str, Tensor] = {}

    def scan(self, path: Path) -> Iterator[Scanned | Skipped]:
        """Yield a result for each tensor of a file. Raises `Unreadable`, perhaps after some."""
        try:
            with ExitStack() as stack:
                yield from self._scan_all(path, _contents(path, stack))
        except Unreadable:
            raise
        except OSError as error:
            raise Unreadable(error.strerror or str(error)) from error
        except BadZipFile as error:
            raise Unreadable(f"truncated or damaged ({error})") from error
        except Exception as error:
            # zipfile and numpy have many errors for damage, and a traceback's status means NaN.
            raise Unreadable(f"cannot be read ({type(error).__name__}: {error})") from error

    def _scan_all(self, path: Path, items: list[Tensor | Skipped]) -> Iterator[Scanned | Skipped]:
        own, config = _by_name(items), Config(path.parent)
        has_packed = any(tensor.dtype.startswith(("uint", "float8")) for tensor in own.values())
        others = ChainMap(own, self._shards_with(path) if has_packed else {})
        for item in items:
            if isinstance(item, Skipped):
                yield item
                continue
            tensor = as_computed(item, others, config)
            array = measure_runs(tensor.dtype, tensor.shape, tensor.read(RUN))
            yield Scanned(tensor.name, array, tensor.caveat)

    def _shards_with(self, path: Path) -> dict[str, Tensor]:
        if path.suffix.lower() != ".safetensors":
            return {}
        if self._family != _family(path):
            self._family, self._relatives = _family(path), {}
            for other in sorted(path.parent.iterdir()):
                if _family(other) == self._family:
                    with suppress(OSError, Unreadable):  # its own turn reports that
                        self._relatives |= _by_name(safetensors_file.contents(other))
        return self._relatives


def _family(path: Path) -> tuple[Path, str]:
    """The shards of a model differ only in their numbers."""
    return path.parent, re.sub(r"\d+", "0", path.name)


def _by_name(items: list[Tensor | Skipped]) -> dict[str, Tensor]:
    return {item.name: item for item in items if isinstance(item, Tensor)}


def _contents(path: Path, stack: ExitStack) -> list[Tensor | Skipped]:
    size, suffix = path.stat().st_size, path.suffix.lower()
    if suffix not in SUFFIXES or not path.is_file():
        raise Unreadable("not a safetensors, npz, npy or gguf file")
    if not size:
        raise Unreadable("the file is empty")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise Unreadable("a Git LFS pointer; `git lfs pull` fetches the weights")
    if suffix == ".npz":
        return numpy_file.npz_contents(stack.enter_context(ZipFile(path)))
    if suffix == ".npy":
        return numpy_file.npy_contents(path)
    return gguf_file.contents(path) if suffix == ".gguf" else safetensors_file.contents(path)

"""Which files a scan reads."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mlxnan.scanning.quantized import CONFIG

SUFFIXES = (".safetensors", ".npz", ".npy", ".gguf")
_INDEX = ".safetensors.index.json"
# A clean result must not seem to cover these.
_OTHER_WEIGHTS = (".bin", ".ckpt", ".h5", ".msgpack", ".onnx", ".pkl", ".pt", ".pth")
_GGUF_PART = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.gguf)", re.IGNORECASE)


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)
    indexes: list[Path] = field(default_factory=list)
    other_formats: list[Path] = field(default_factory=list)
    errors: dict[Path, str] = field(default_factory=dict)

    def inputs(self) -> set[Path]:
        """What a report must not overwrite."""
        configs = {file.parent / CONFIG for file in self.files}
        return {*self.files, *self.indexes, *self.other_formats, *self.errors, *configs}


def list_files(target: Path) -> Listing:
    listing = Listing()
    if os.path.isdir(target):
        for path in _walk(target, listing, set()):
            _add(path, listing)
        if not listing.files and not listing.errors:
            listing.errors[target] = "holds no safetensors, npz, npy or gguf file"
    elif _is_index(target):
        _add(target, listing)
    else:
        listing.files.append(target)
    listing.files = sorted(set(listing.files))
    return listing


def _walk(folder: Path, listing: Listing, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:  # links may form a loop
        return
    seen.add(folder.resolve())
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        listing.errors[folder] = str(error.strerror)
        return
    for path in paths:
        if not os.path.isdir(path):
            if not path.name.startswith("._"):  # macOS keeps a file's attributes in these
                yield path
        elif not path.name.startswith("."):
            yield from _walk(path, listing, seen)


def _is_index(path: Path) -> bool:
    return path.name.lower().endswith(_INDEX)


def _add(path: Path, listing: Listing) -> None:
    if _is_index(path):
        listing.indexes.append(path)
        _add_parts(_shard_names(path, listing), path, listing)
    elif part := _GGUF_PART.fullmatch(path.name):
        names = {f"{part[1]}{n:05}{part[2]}" for n in range(1, int(part[3]) + 1)}
        _add_parts(names | {path.name}, path, listing)
    elif path.suffix.lower() in SUFFIXES:
        listing.files.append(path)
    elif path.suffix.lower() in _OTHER_WEIGHTS:
        listing.other_formats.append(path)


def _shard_names(index: Path, listing: Listing) -> set[str]:
    try:
        names = {os.fspath(name) for name in json.loads(index.read_bytes())["weight_map"].values()}
        if not names:
            raise KeyError("weight_map")
        return names
    except OSError as error:
        listing.errors[index] = str(error.strerror)
    except ValueError as error:
        listing.errors[index] = f"not valid JSON ({error})"
    except (AttributeError, KeyError, TypeError):
        listing.errors[index] = "has no weight_map from tensor names to files"
    return set()


def _add_parts(names: set[str], source: Path, listing: Listing) -> None:
    for name in sorted(names):
        path = source.parent / name
        if os.path.lexists(path):
            listing.files.append(path)
        else:
            listing.errors.setdefault(path, f"missing, but {source.name} calls for it")

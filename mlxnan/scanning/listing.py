"""Which files a scan reads."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlxnan.scanning.quantized import CONFIG

SUFFIXES = (".safetensors", ".npz", ".npy", ".gguf")
_INDEX = ".safetensors.index.json"
# A clean result must not seem to cover these.
_OTHER_WEIGHTS = (".bin", ".ckpt", ".h5", ".msgpack", ".onnx", ".pkl", ".pt", ".pth")
# Only this spelling, because a name such as step_100_of_5000 is no shard's.
_SHARD = re.compile(r"(?P<head>.*-)(?P<number>\d+)(?P<tail>-of-(?P<count>0*\d{1,4})\D.*)", re.I)


@dataclass
class Listing:
    """The files under a scan's targets by kind, and why some cannot be read."""

    files: list[Path] = field(default_factory=list)
    indexes: list[Path] = field(default_factory=list)
    other_formats: list[Path] = field(default_factory=list)
    errors: dict[Path, str] = field(default_factory=dict)

    def inputs(self) -> set[Path]:
        """Return the paths that a report must not overwrite."""
        configs = {file.parent / CONFIG for file in self.files}
        return {*self.files, *self.indexes, *self.other_formats, *self.errors, *configs}


def list_files(targets: Sequence[Path]) -> Listing:
    """List the files to read, each once. A shard that is missing from its folder is an error."""
    listing = Listing()
    for target in targets:
        if os.path.isdir(target):
            _add_folder(target, listing)
        elif _is_index(target):
            _add(target, listing)
        else:
            listing.files.append(target)
    # Only the folder is resolved, because a model's shards may be links to files of other names.
    by_place = {(os.path.realpath(path.parent), path.name): path for path in listing.files}
    listing.files = sorted(by_place.values())
    _note_missing_shards(listing)
    return listing


def _add_folder(folder: Path, listing: Listing) -> None:
    paths = list(_walk(folder, listing, set()))
    for path in paths:
        _add(path, listing)
    if not any(_is_index(path) or path.suffix.lower() in SUFFIXES for path in paths):
        listing.errors.setdefault(folder, "holds no safetensors, npz, npy or gguf file")


def _note_missing_shards(listing: Listing) -> None:
    """A name such as model-00001-of-00002 tells which other files its folder should hold."""
    families: dict[tuple[Path, str, str], list[re.Match[str]]] = {}
    for path in listing.files:
        if (shard := _SHARD.fullmatch(path.name)) and os.path.lexists(path):
            families.setdefault((path.parent, shard["head"], shard["tail"]), []).append(shard)
    for (folder, head, tail), shards in families.items():
        count, width = int(shards[0]["count"]), min(len(shard["number"]) for shard in shards)
        paths = [folder / f"{head}{number:0{width}}{tail}" for number in range(count + 1)]
        # Some models count from 0. Of those, gpt-oss has one more shard than its names say.
        for path in paths[:-1] if os.path.lexists(paths[0]) else paths[1:]:
            if not os.path.lexists(path):
                listing.errors.setdefault(path, f"missing, but {shards[0].string} calls for it")


def _walk(folder: Path, listing: Listing, visited: set[Path]) -> Iterator[Path]:
    if folder.resolve() in visited:  # links may form a loop
        return
    visited.add(folder.resolve())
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
            yield from _walk(path, listing, visited)


def _is_index(path: Path) -> bool:
    return path.name.lower().endswith(_INDEX)


def _add(path: Path, listing: Listing) -> None:
    if _is_index(path):
        listing.indexes.append(path)
        _add_shards(path, listing)
    elif path.suffix.lower() in SUFFIXES:
        listing.files.append(path)
    elif path.suffix.lower() in _OTHER_WEIGHTS:
        listing.other_formats.append(path)


def _add_shards(index: Path, listing: Listing) -> None:
    try:
        names = {os.fspath(name) for name in json.loads(index.read_bytes())["weight_map"].values()}
        if not names:
            raise KeyError("weight_map")
    except OSError as error:
        listing.errors[index] = str(error.strerror)
    except ValueError as error:
        listing.errors[index] = f"not valid JSON ({error})"
    except (AttributeError, KeyError, TypeError):
        listing.errors[index] = "has no weight_map from tensor names to files"
    else:
        for path in (index.parent / name for name in sorted(names)):
            if os.path.lexists(path):
                listing.files.append(path)
            else:
                listing.errors.setdefault(path, f"missing, but {index.name} calls for it")

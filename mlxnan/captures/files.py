"""A capture's folder: written all at once, and checked against its digests when read."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import mlx.core as mx

from mlxnan.captures.read import decode
from mlxnan.captures.schema import Contents, Unusable
from mlxnan.captures.write import encode
from mlxnan.core import interrupts
from mlxnan.scanning import safetensors_file
from mlxnan.scanning.tensors import Unreadable

FORMAT = 1
DOCUMENT, TENSORS = "capture.json", "arrays.safetensors"
MOST_DOCUMENT_BYTES = 256 << 20
_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError),
    *(RuntimeError, Unreadable),  # MLX's refusals, and RecursionError
)


def write(contents: Contents, path: Path) -> None:
    """Save a capture. It replaces an older one at `path` only once it is whole."""
    document, tensors = encode(contents)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _hidden_beside(path)
    partial.mkdir()
    try:
        with open(partial / TENSORS, "wb") as file:
            mx.save_safetensors(file, tensors)
            _sync(file)
        document = {"format": FORMAT, "arrays_sha256": _digest_of(partial / TENSORS)} | document
        with open(partial / DOCUMENT, "wb") as file:
            file.write(json.dumps(sealed(document), allow_nan=False).encode() + b"\n")
            _sync(file)
        _swap(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _hidden_beside(path: Path) -> Path:
    return path.with_name(f".partial-{uuid.uuid4().hex}")


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _swap(new: Path, path: Path) -> None:
    if not path.is_dir():
        new.rename(path)
        return
    old = path.rename(_hidden_beside(path))
    try:
        new.rename(path)
    except BaseException:
        old.rename(path)
        raise
    for entry in list(old.iterdir()):
        if entry.name not in (DOCUMENT, TENSORS):  # the user's own
            entry.rename(path / entry.name)
    shutil.rmtree(old)


def _digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def sealed(document: dict[str, Any]) -> dict[str, Any]:
    """Add the digest of a document's content, which does not depend on the file's layout."""
    content = {name: value for name, value in document.items() if name != "sha256"}
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return content | {"sha256": hashlib.sha256(text.encode()).hexdigest()}


def read(path: Path) -> Callable[[], Contents]:
    """Read a capture, and return what makes a new copy of its contents without the files.

    Raises `Unusable`, or `FileNotFoundError` if there is nothing at `path`.
    """
    if not path.exists():
        raise FileNotFoundError(f"cannot open the capture {path}: no such folder")
    try:
        return _read(path.parent if path.name in (DOCUMENT, TENSORS) else path)
    except (Unusable, OSError) as error:
        interrupts.pass_on(error)
        reason = getattr(error, "strerror", None) or str(error)
    except _MALFORMED as error:
        interrupts.pass_on(error)
        detail = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        reason = f"it is damaged ({detail.partition(chr(10))[0][:200]})"
    raise Unusable(f"cannot open the capture {path}: {reason}")


def _read(folder: Path) -> Callable[[], Contents]:
    document = _document(_existing(folder / DOCUMENT))
    if _digest_of(_existing(folder / TENSORS)) != document["arrays_sha256"]:
        raise Unusable(f"{TENSORS} is damaged or truncated")
    safetensors_file.contents(folder / TENSORS)  # MLX would trust its header
    tensors = mx.load(str(folder / TENSORS), stream=mx.cpu)
    mx.eval(tensors)
    decode(document, tensors)  # for its errors
    return lambda: decode(document, tensors)


def _existing(path: Path) -> Path:
    if path.is_file():
        return path
    inside = []
    with suppress(OSError):
        inside = sorted(found.parent.name for found in path.parent.glob(f"[!.]*/{DOCUMENT}"))
    if inside:
        raise Unusable(f"it is a folder of captures, so name one: {', '.join(inside[:5])}")
    raise Unusable(f"it has no {path.name}")


def _document(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MOST_DOCUMENT_BYTES:
        raise Unusable(f"{DOCUMENT} is larger than {MOST_DOCUMENT_BYTES >> 20} MiB")
    try:
        document = json.loads(path.read_bytes())
    except ValueError:
        raise Unusable(f"{DOCUMENT} is damaged or truncated") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is int and version > FORMAT:
        raise Unusable(f"its format {version} is newer than this mlxnan's {FORMAT}: upgrade mlxnan")
    if version != FORMAT or document != sealed(document):
        raise Unusable(f"{DOCUMENT} is damaged, or was edited")
    return document  # type: ignore[no-any-return]

"""`mlxnan scan`: find NaN and Inf in saved tensors."""

import argparse
import sys
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mlxnan.cli.options import ReportFile, UsageError
from mlxnan.core.console import print_line
from mlxnan.report import json_view
from mlxnan.report.words import counted, listed
from mlxnan.scanning import results
from mlxnan.scanning.listing import Listing, list_files
from mlxnan.scanning.on_disk import FileScanner, Scanned
from mlxnan.scanning.tensors import Skipped, Unreadable

SUMMARY = "find NaN and Inf in safetensors, npz, npy and gguf files"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Name each tensor that holds a NaN or an Inf, or would overflow float16."
    parser.epilog = "Exit status: 0 clean, 1 bad values, 2 something could not be read."
    parser.add_argument("--json", metavar="FILE", help="also write every tensor's figures to FILE")
    parser.add_argument("targets", metavar="PATH", nargs="+", type=Path, help="a file or a folder")


def run(options: argparse.Namespace) -> int:
    """Scan the files, and return the exit status."""
    listing = list_files(options.targets)
    file = None if options.json is None else _report_file(options.json, listing)
    outcome, scanner = _Outcome(listing.other_formats), FileScanner()
    for path, reason in listing.errors.items():
        outcome.fail(path, reason)
    for path in listing.files:
        try:
            for item in scanner.scan(path):
                outcome.add(path, item)
        except Unreadable as error:
            outcome.fail(path, str(error))
    outcome.conclude()
    if file is not None:
        try:
            file.write_json(outcome.to_dict())
        except OSError as error:
            raise UsageError(f"cannot write {options.json}: {error.strerror}") from error
    return outcome.status


def _report_file(name: str, listing: Listing) -> ReportFile:
    file = ReportFile(name, "")
    if path := next(filter(file.is_same, listing.inputs()), None):
        raise UsageError(f"the report would overwrite {path}, which is being scanned")
    return file


@dataclass
class _Outcome:
    """Prints findings as they come, because a large model takes minutes."""

    other_formats: list[Path]
    tensors: list[tuple[Path, Scanned]] = field(default_factory=list)
    skipped: list[tuple[Path, Skipped]] = field(default_factory=list)
    errors: dict[Path, str] = field(default_factory=dict)
    heading: Path | None = None

    @property
    def found(self) -> bool:
        return any(tensor.array.first_bad is not None for _, tensor in self.tensors)

    @property
    def status(self) -> int:
        if self.found and not self.errors:
            return 1
        return 2 if self.errors or self.skipped else 0

    def add(self, path: Path, item: Scanned | Skipped) -> None:
        if isinstance(item, Skipped):
            self.skipped.append((path, item))
            print_line(f"mlxnan: {path}: skipped {item.name}: {item.reason}", sys.stderr)
            return
        self.tensors.append((path, item))
        if results.is_notable(item.array):
            if self.heading != path:
                self.heading = path
                print_line(str(path))
            print_line(f"  {results.line(item.name, item.array)}")

    def fail(self, path: Path, reason: str) -> None:
        self.errors[path] = reason
        print_line(f"mlxnan: {path}: {reason}", sys.stderr)

    def conclude(self) -> None:
        if not self.tensors and self.status:
            return  # the error is all that there is to say
        caveats = Counter(tensor.caveat for _, tensor in self.tensors if tensor.caveat)
        for caveat, count in caveats.items():
            print_line(f"float16 overflow is unknown for {counted(count, 'tensor')}: {caveat}")
        if self.other_formats:
            print_line(f"in other formats, and not read: {listed(self.other_formats, most=1)}")
        parts = [results.summary([tensor.array for _, tensor in self.tensors], "tensor")]
        if self.skipped:
            parts.append(f"{len(self.skipped):,} skipped")
        if self.errors:
            parts.append(f"{counted(len(self.errors), 'file')} could not be read")
        print_line("; ".join(parts))

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": json_view.FORMAT,
            "found": self.found,
            "tensors": [_tensor_dict(path, tensor) for path, tensor in self.tensors],
            "skipped": [{"file": str(path), **asdict(item)} for path, item in self.skipped],
            "errors": [{"file": str(path), "reason": why} for path, why in self.errors.items()],
            "other_formats": list(map(str, self.other_formats)),
        }


def _tensor_dict(path: Path, tensor: Scanned) -> dict[str, Any]:
    fields = {"file": str(path), "name": tensor.name, **asdict(tensor.array)}
    if tensor.caveat and not tensor.array.overflows_float16:
        fields["overflows_float16"] = None
    return fields | {"caveat": tensor.caveat}

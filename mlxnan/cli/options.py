"""What the commands share: usage errors, options, and the settings and files that those name."""

import argparse
import importlib
import json
import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from mlxnan.core import ranks
from mlxnan.core.budget import DEFAULT_SECONDS
from mlxnan.core.precision_plan import Plan

if TYPE_CHECKING:  # `mlxnan run` starts sooner without the reports
    from mlxnan.report.report import Report


class UsageError(Exception):
    """The command line asks for something that cannot be done."""


def require_mlx() -> None:
    """Load MLX, and refuse one that is missing or too old."""
    try:
        importlib.import_module("mlxnan.backend")
    except ImportError as error:
        raise UsageError(str(error)) from error


class Parser(argparse.ArgumentParser):
    """A parser that raises `UsageError`, and reads `-mname` as Python does."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """As for `python`, all that follows `-mname` is the module's."""
        words, at = list(sys.argv[1:] if args is None else args), 0
        while at < len(words) and words[at].startswith("--"):
            action = self._option_string_actions.get(words[at])
            at += 1 if "=" in words[at] or (action and action.nargs == 0) else 2
        if at < len(words) and words[at].startswith("-m") and words[at] != "-m":
            words[at : at + 1] = ["-m", words[at][2:]]
        return super().parse_known_args(words, namespace)


class ReportFile:
    """The file of `--json` or `--html`. A path that cannot be written is refused at once."""

    def __init__(self, path: str, script: str) -> None:
        self.path = os.path.abspath(path)  # the script may change directory
        # What goes to a pipe, a terminal or the program's own output cannot be replaced later.
        is_special = os.path.exists(path) and not os.path.isfile(path)
        self.is_stream = is_special or self._descriptor() is not None
        if not self.is_stream:
            self.path = str(ranks.own_path(Path(self.path)))
        existed = os.path.lexists(self.path)
        if self.is_same(script):
            raise UsageError(f"the report would overwrite the script {script}")
        try:
            if not Path(self.path).is_fifo():  # whose reader would take that for the end
                open(self.path, "a").close()
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error
        if not existed:
            os.remove(self.path)

    def is_same(self, other: str | Path) -> bool:
        """Return whether another path leads to this file, which then exists."""
        return all(map(os.path.exists, (self.path, other))) and os.path.samefile(self.path, other)

    def _descriptor(self) -> int | None:
        """Return the number of stdout or stderr, if the path leads to the same file."""
        for number in (1, 2):
            with suppress(OSError):
                if os.path.samestat(os.stat(self.path), os.fstat(number)):
                    return number
        return None

    def write(self, text: str) -> None:
        """Replace the file's text, or add to a stream."""
        number = self._descriptor()  # to open it again would erase what the program has printed
        target = self.path if number is None else os.dup(number)
        with open(target, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text + "\n")

    def write_json(self, fields: dict[str, Any]) -> None:
        """Replace the file's text with JSON."""
        self.write(_json_text(fields))


def _json_text(fields: dict[str, Any]) -> str:
    return json.dumps(fields, indent=2, allow_nan=False)


@dataclass(frozen=True)
class Settings:
    """What the options of a command ask of a run."""

    json: ReportFile | None = None
    html: ReportFile | None = None
    budget: float = DEFAULT_SECONDS
    repro: Path | None = None
    capture: Path | None = None
    on_nan: Literal["raise", "warn", "skip"] = "raise"
    strict: bool = True
    headroom: bool = False
    verify: bool = False
    audit: bool = False  # of random draws
    pdb: bool = False
    verbose: bool = False
    plan: Plan | None = None

    def report_files(self, is_draft: bool) -> list[tuple[ReportFile, Callable[["Report"], str]]]:
        """Return the files of `--json` and `--html`, each with the view that it takes.

        A draft is a report that a later one replaces, so no stream gets it.
        """
        from mlxnan.report import page

        views = (self.json, lambda report: _json_text(report.to_dict())), (self.html, page.as_page)
        return [(file, view) for file, view in views if file and not (is_draft and file.is_stream)]

    def write(self, report: "Report", is_draft: bool = False) -> bool:
        """Write a report to its files, and return whether that worked. This imports MLX."""
        from mlxnan.monitor.output import rendered, say

        worked = True
        for file, view in self.report_files(is_draft):
            try:
                if (text := rendered(view, report)) is None:
                    worked = False
                else:
                    file.write(text)
            except OSError as error:
                say(f"cannot write the report: {error}")
                worked = False
        return worked


def add_verbose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="print every row of the report")


def add_to(parser: argparse.ArgumentParser) -> None:
    """Add the options that `bisect` and `replay` share."""
    add_verbose(parser)
    add = parser.add_argument
    add("--json", metavar="FILE", help="also write the report to FILE")
    add("--html", metavar="FILE", help="also write it as one page, to FILE")
    add("--repro", metavar="DIR", help="write DIR/repro.py, in plain MLX")
    budget = "time for one diagnosis, and for an audit of draws (default: %(default)s)"
    add("--budget", metavar="SECONDS", type=seconds, default=DEFAULT_SECONDS, help=budget)
    add("--pdb", action="store_true", help="open the debugger after the report")


def settings(options: argparse.Namespace, target: str) -> Settings:
    """Return the settings, or refuse a path that cannot be written, before the run starts."""
    json, html = (
        None if path is None else ReportFile(path, target) for path in (options.json, options.html)
    )
    if json and html and json.path == html.path:
        raise UsageError("--json and --html name the same file")
    repro = None if options.repro is None else ranks.own_path(writable_folder(options.repro))
    if repro and (repro / "repro.py").resolve() == Path(target).resolve():
        raise UsageError(f"the reproducer would overwrite the script {target}")
    return Settings(json, html, options.budget, repro, pdb=options.pdb, verbose=options.verbose)


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of seconds, 0 or more, and got {text!r}")


def writable_folder(name: str) -> Path:
    """Return a folder's absolute path, if it could be written in. It is not made yet."""
    folder = Path(name).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write in {name}: {nearest} is not a writable folder")
    return folder

"""The options that `bisect` and `replay` share."""

import argparse
import math
import os
from contextlib import suppress
from pathlib import Path

from mlxnan.cli.report_file import ReportFile
from mlxnan.cli.settings import Settings
from mlxnan.cli.usage import UsageError
from mlxnan.core import ranks
from mlxnan.core.budget import DEFAULT_SECONDS


def add_verbose(parser: argparse.ArgumentParser) -> None:
    """Add `--verbose`."""
    parser.add_argument("--verbose", action="store_true", help="print every row of the report")


def add_to(parser: argparse.ArgumentParser) -> None:
    """Add the options that `bisect` and `replay` share."""
    add_verbose(parser)
    parser.add_argument("--json", metavar="FILE", help="also write the report to FILE")
    parser.add_argument("--html", metavar="FILE", help="also write it as one page, to FILE")
    parser.add_argument("--repro", metavar="DIR", help="write DIR/repro.py, in plain MLX")
    parser.add_argument(
        "--budget",
        metavar="SECONDS",
        type=_seconds,
        default=DEFAULT_SECONDS,
        help="time for one diagnosis, and for an audit of draws (default: %(default)s)",
    )
    parser.add_argument("--pdb", action="store_true", help="open the debugger after the report")


def settings(options: argparse.Namespace, target: str) -> Settings:
    """Refuses a path that cannot be written, before the run starts."""
    json, html = (
        None if path is None else ReportFile(path, target) for path in (options.json, options.html)
    )
    if json and html and json.path == html.path:
        raise UsageError("--json and --html name the same file")
    repro = None if options.repro is None else ranks.own_path(writable_folder(options.repro))
    if repro and (repro / "repro.py").resolve() == Path(target).resolve():
        raise UsageError(f"the reproducer would overwrite the script {target}")
    return Settings(json, html, options.budget, repro, pdb=options.pdb, verbose=options.verbose)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of seconds, 0 or more, and got {text!r}")


def writable_folder(name: str) -> Path:
    """It is made only when there is something to put in it."""
    folder = Path(name).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write in {name}: {nearest} is not a writable folder")
    return folder

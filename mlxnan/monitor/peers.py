"""Lets each rank of a distributed job label its report, and wait while the others write theirs.

The launcher kills all ranks once one has failed. Ranks cannot settle that with a collective,
because those that saw no fault are in one of the program's. So each leaves a note in a folder for
the others on its machine, and waits only so long for notes that may never come.
"""

import atexit
import hashlib
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxnan.containment import suppressed
from mlxnan.core import ranks
from mlxnan.monitor.output import say
from mlxnan.report.report import Report
from mlxnan.report.sections.ranks import Ranks
from mlxnan.report.words import location

# Seconds to wait for the others once the origin is named, and while it is not.
SHORT_WAIT, LONG_WAIT = 5, 60
_STARTED = time.time()  # an older note is of an earlier job


def labelled(report: Report) -> Report:
    """Return the report with this rank's number, if there are several ranks."""
    if (rank := ranks.own()) is None:
        return report
    section = report.ranks or Ranks()
    if section.rank is not None:
        return report
    born_here = None if report.origin is None else section.collective is None
    section = replace(section, rank=rank.number, size=rank.size, born_here=born_here)
    return replace(report, headline=f"rank {rank.number}: {report.headline}").with_section(section)


def any_of(groups: list[Any], failed: bool) -> bool:
    """Return whether any rank failed. All ranks of each group must ask at the same point."""
    for group in groups:
        failed = bool(mx.distributed.all_sum(mx.array([int(failed)]), group=group))
    return failed


def leave() -> None:
    """Post that this rank found nothing, and point to the reports of those that did."""
    if (rank := ranks.own()) is not None:
        _post(rank, None)
        _point_to_origins(rank)


def _post(rank: ranks.Rank, report: Report | None) -> None:
    """Tell the others that this rank has nothing more to write."""
    with suppressed(OSError):
        draft = _folder(rank) / f"{rank.number}.draft"
        draft.write_text(_birthplace(report), encoding="utf-8", errors="backslashreplace")
        draft.replace(draft.with_suffix(""))


def wait_at_exit(report: Report, took: float) -> None:
    """Wait at exit, in case an error ends the process. Python prints the error first."""
    if ranks.own() is not None:
        atexit.unregister(wait)
        atexit.register(wait, report, took)


def wait(report: Report | None, took: float, all_go_on: bool = False) -> None:
    """Wait for the others, and point to those that name an origin if this rank cannot.

    `took` is the seconds of this rank's diagnosis, by which we judge theirs. With `all_go_on`,
    the others were not stopped and may have work to finish.
    """
    if (rank := ranks.own()) is None:
        return
    _post(rank, report)
    deadline, is_named = time.monotonic() + LONG_WAIT + 4 * took, bool(_birthplace(report))
    with suppress(KeyboardInterrupt):  # the program is ending already
        while len(notes := _notes(rank)) < rank.size and time.monotonic() < deadline:
            if not all_go_on and (is_named or any(notes.values())):
                deadline = min(deadline, time.monotonic() + SHORT_WAIT + took)
            time.sleep(0.05)
    if not is_named:
        _point_to_origins(rank)


def _point_to_origins(rank: ranks.Rank) -> None:
    for number, note in _notes(rank).items():
        if note:
            say(f"rank {rank.number}: see the report of rank {number}, {note}")


def _birthplace(report: Report | None) -> str:
    if report is None or report.origin is None or (report.ranks and report.ranks.collective):
        return ""
    frame = report.origin.frame
    return f"where it was born at {location(frame)}" if frame else "where it came in as data"


def _folder(rank: ranks.Rank) -> Path:
    job = hashlib.sha256(rank.job.encode()).hexdigest()[:16]
    # Not TMPDIR, which ranks may each have their own of, to keep MLX's kernels apart.
    folder = Path("/tmp", f"mlxnan-{os.getuid()}-{job}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} is another user's")
    return folder


def _notes(rank: ranks.Rank) -> dict[int, str]:
    notes = {}
    for number in range(rank.size):
        with suppressed(OSError):
            if (path := _folder(rank) / str(number)).stat().st_mtime >= _STARTED:
                notes[number] = path.read_text(encoding="utf-8")
    return notes

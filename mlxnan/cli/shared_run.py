"""What the processes of one run share, as files in a private folder.

The first process, the root, makes the folder when it first starts another, and removes it at the
end. A child appends its messages to a file there, and signals the root, which shows them.
"""

import fcntl
import io
import json
import os
import pickle
import shutil
import threading
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from mlxnan.cli import process, startup
from mlxnan.cli.options import Settings
from mlxnan.report.report import Report

# Marks: what has happened in any process. Each is an empty file whose name begins so.
NAMED = "named"  # a child has named an origin, and may not live to finish its report
SHOWN = "shown-"  # one for each report
UNWRITTEN = "unwritten"  # the report's files could not be written
STOP = "stop"


@dataclass
class Tally:
    """What one process has checked."""

    command: str
    arrays: int
    ops: int
    reads: int  # of arrays, also of mere data, which needs no check
    unseen: int
    has_failed: bool
    is_complete: bool  # it would be no loss if the process ended now


class SharedRun:
    """One process's view of the run. Until the folder is made, the root keeps it in memory."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        parent = os.environ.get("TMPDIR", "")
        is_usable = os.access(parent, os.W_OK) and os.pathsep not in parent
        name = f"mlxnan-run-{os.urandom(8).hex()}"
        self.folder = Path(os.path.abspath(parent if is_usable else "/tmp"), name)
        self._root, self._is_terminal = os.getpid(), os.isatty(2)
        self._is_open = self._is_over = False
        self._marks: set[str] = set()
        self._relayed = 0  # bytes of the messages

    @staticmethod
    def load(folder: str) -> "SharedRun":
        """Return the run that has this folder."""
        run: SharedRun = pickle.loads(Path(folder, "run").read_bytes())
        return run

    @property
    def is_root(self) -> bool:
        return os.getpid() == self._root

    @property
    def is_over(self) -> bool:
        """Whether this is a child that has outlived the root."""
        return not self.is_root and not os.path.isdir(self.folder)

    def open(self) -> bool:
        """Make the folder if need be, and return whether it is there."""
        with _opening, suppress(OSError):
            if self.is_root and not self._is_open and not self._is_over:
                self.folder.mkdir(mode=0o700)
                self._is_open = True
                for name in [*self._marks, "messages"]:
                    (self.folder / name).touch()
                self.save()
                (self.folder / "sitecustomize.py").symlink_to(os.path.abspath(startup.__file__))
        return self._is_open and os.path.exists(self.folder / "sitecustomize.py")

    def save(self) -> None:
        """Write what `load` reads."""
        self._replace("run", pickle.dumps(self))

    def close(self) -> None:
        """Remove the folder."""
        self._is_over = True
        if self._is_open:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _replace(self, name: str, data: bytes) -> None:
        draft = self.folder / f"draft-{os.getpid()}"
        draft.write_bytes(data)
        draft.replace(self.folder / name)

    def _files(self, prefix: str) -> list[Path]:
        with suppress(OSError):
            return sorted(self.folder.glob(f"{prefix}*")) if self._is_open else []
        return []

    def mark(self, name: str) -> None:
        """Let all processes know of something."""
        self._marks.add(name)
        if self._is_open:
            with suppress(OSError):
                (self.folder / name).touch()

    def has(self, name: str) -> bool:
        """Return whether any process has made a mark."""
        return name in self._marks or (self._is_open and os.path.exists(self.folder / name))

    def reports(self) -> int:
        """Return the number of reports that all processes have shown."""
        names = self._marks | {path.name for path in self._files(SHOWN)}
        return sum(name.startswith(SHOWN) for name in names)

    def stop(self) -> None:
        """Have the root stop now, and each child at its next evaluation."""
        self.mark(STOP)
        self.wake_root()

    def wake_root(self) -> None:
        """Have the root look at the folder."""
        if not self.is_root and not self.is_over:
            process.wake(self._root)

    def take_turn(self) -> None:
        """Wait until no other process diagnoses a fault, and keep them waiting until `end_turn`."""
        if self._is_open and not _turn:
            with suppress(OSError):
                _turn.append(os.open(self.folder / "turn", os.O_WRONLY | os.O_CREAT, 0o600))
                fcntl.lockf(_turn[0], fcntl.LOCK_EX)

    def end_turn(self) -> None:
        while _turn:
            os.close(_turn.pop())

    def post(self, name: str, tally: Tally) -> None:
        """Publish what this process has checked so far. A child may be killed at any time."""
        with suppress(OSError):
            self._replace(f"tally-{name}", json.dumps(astuple(tally)).encode())

    def tallies(self) -> list[Tally]:
        """Return what the other processes have checked."""
        return [Tally(*json.loads(path.read_bytes())) for path in self._files("tally-")]

    def leave(self, name: str, finding: tuple[str, Report] | None) -> None:
        """Publish the mark and the report that are due if this child is killed now, if any."""
        with suppress(OSError):
            self._replace(f"left-{name}", pickle.dumps(finding))

    def left(self) -> list[tuple[str, Report]]:
        """Return what children have left for the root to report."""
        found = (pickle.loads(path.read_bytes()) for path in self._files("left-"))
        return list(filter(None, found))

    def unfollowed(self) -> list[str]:
        """Return the children that were not checked, each with the reason."""
        return [os.fsdecode(path.read_bytes()) for path in self._files(startup.UNFOLLOWED)]

    def messages(self) -> "_Messages":
        """Return what a child writes to in place of stderr, which its parent may discard."""
        return _Messages(self, self._is_terminal)

    def relay(self) -> None:
        """Show what the children have written since the last call."""
        if self._is_open and self.is_root:
            with suppress(OSError), open(self.folder / "messages", "rb") as file:
                start = file.seek(self._relayed)
                data = file.read()
                if start == self._relayed:  # or else a signal's call has come between
                    self._relayed += len(data)
                    process.write_unbuffered(data)


_opening = threading.RLock()
_turn: list[int] = []  # the locked file


def _renew_lock() -> None:
    global _opening
    _opening = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class _Messages(io.StringIO):
    encoding = "utf-8"

    def __init__(self, run: SharedRun, is_terminal: bool) -> None:
        super().__init__()
        self._run, self._is_terminal = run, is_terminal

    def isatty(self) -> bool:
        return self._is_terminal

    def write(self, text: str) -> int:
        with suppress(OSError), open(self._run.folder / "messages", "ab", buffering=0) as file:
            file.write(text.encode(errors="backslashreplace"))
        self._run.wake_root()
        return len(text)

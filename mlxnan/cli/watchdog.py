"""After a fault, interrupts a main thread that would wait for ever, as the stacks tell."""

import _thread
import dis
import io
import sys
import tarfile
import threading
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from mlxnan.cli import process
from mlxnan.core.source import frames, module_of
from mlxnan.core.threads import is_in_mlx

_TICK_SECONDS = 0.05
_QUIET_TICKS, _STUCK_TICKS, _NOTICE_TICKS = 10, 30, 200
_NOTICE = "mlxnan: the program is still cleaning up, or going on. Ctrl-C interrupts it.\n"
_WAITS = {"wait", "join", "_wait_for_tstate_lock", "_shutdown"}
_C_WAITS = {"get", "acquire"}  # of a `SimpleQueue` and of a lock, which have no frame
# The outermost frame of a script, of a module, and of a process that a thread has forked.
_ENTRIES = ("<module>", "_run_module_as_main", "_bootstrap")
_FILES = (io.IOBase, zipfile.ZipFile, tarfile.TarFile)


class Watchdog:
    """Signals the main thread in two cases, and never while a thread is seen to save.

    It has not been told of the fault, and no thread uses MLX or holds a file. Or all threads wait
    for one another, and then the signal ends only the wait.
    """

    def __init__(
        self, interrupt: Callable[[FrameType | None], None], on_tick: Callable[[bool], None]
    ) -> None:
        self._interrupt = interrupt
        self._on_tick = on_tick  # is told whether the main thread knows, and is still in the script
        self.main_knows = False
        self.evaluations = 0
        self.is_done = False
        self.gives_notice = True
        self._seen: dict[int, tuple[FrameType, int]] = {}
        self._polling: set[int] = set()

    def start(self) -> None:
        """Start to watch, in a thread of its own."""
        with suppress(RuntimeError):  # some Pythons start no thread once the main one has ended
            _thread.start_new_thread(self._watch, ())

    def _watch(self) -> None:
        main, own = threading.main_thread().ident or 0, _thread.get_ident()
        ticks = quiet = stuck = 0
        while not self.is_done:
            evaluations = self.evaluations
            time.sleep(_TICK_SECONDS)
            stacks = {ident: f for ident, f in sys._current_frames().items() if ident != own}
            is_busy = evaluations != self.evaluations or any(map(_may_be_saving, stacks.values()))
            is_running = is_in_script(stacks.get(main))
            self._on_tick(is_running and self.main_knows)
            quiet = quiet + 1 if is_running and not self.main_knows and not is_busy else 0
            stuck = stuck + 1 if self._all_wait(stacks, main) else 0
            if (quiet >= _QUIET_TICKS or stuck >= _STUCK_TICKS) and not self.is_done:
                process.interrupt_main(self._interrupt)
                quiet = stuck = 0
            if (ticks := ticks + 1) == _NOTICE_TICKS and self.gives_notice:
                process.write_stderr(_NOTICE)
            del stacks  # they would keep the program's variables alive

    def _all_wait(self, stacks: dict[int, FrameType], main: int) -> bool:
        needed = {thread.ident for thread in threading.enumerate() if not thread.daemon} | {main}
        is_joining = main in stacks and _is_joining_at_exit(stacks[main])
        waiting = [
            self._waits(ident, frame, ident in needed)
            or (is_joining and ident not in needed and not _may_be_saving(frame))
            for ident, frame in stacks.items()
        ]
        return main in stacks and all(waiting)

    def _waits(self, ident: int, frame: FrameType, is_needed: bool) -> bool:
        """Return whether a thread is stuck. One timed wait is a pause, and two are polling."""
        before, place = self._seen.pop(ident, None), (frame, frame.f_lasti)
        if not _is_waiting(frame):
            self._polling.discard(ident)
            return False
        self._seen[ident] = place
        if not _has_timeout(frame):
            return before == place or ident in self._polling
        if before is not None and before[0] is not frame:
            self._polling.add(ident)
        return (ident in self._polling or not is_needed) and not _holds_a_file(frame)


def _may_be_saving(frame: FrameType) -> bool:
    if _is_waiting(frame) and not _has_timeout(frame):
        return False
    return is_in_mlx(frame) or _holds_a_file(frame)


def _is_joining_at_exit(frame: FrameType) -> bool:
    outermost = list(frames(frame))[-1]
    return module_of(outermost) in ("threading", "mlxnan.cli.launch", "sitecustomize")


def is_in_script(innermost: FrameType | None) -> bool:
    """Return whether a stack is the main thread's, before the program's last line."""
    return innermost is not None and list(frames(innermost))[-1].f_code.co_name in _ENTRIES


def _is_waiting(innermost: FrameType) -> bool:
    """Return whether a frame is in a call that only another thread, or a timeout, can end."""
    if module_of(innermost) == "threading":
        return innermost.f_code.co_name in _WAITS
    code = list(dis.get_instructions(innermost.f_code))
    line = [part for part in code if part.offset <= innermost.f_lasti]
    methods = [part.argval for part in line if part.opname in ("LOAD_METHOD", "LOAD_ATTR")]
    loads = [part for part in line if part.opname.startswith(("LOAD_", "CALL"))]
    return bool(methods) and methods[-1] in _C_WAITS and _is_last_callee(loads, methods[-1])


def _is_last_callee(instructions: list[dis.Instruction], name: str) -> bool:
    """Return whether the running call is the first one since `name` was looked up."""
    since = max(i for i, part in enumerate(instructions) if part.argval == name)
    return not any(part.opname.startswith("CALL") for part in instructions[since:-1])


def _has_timeout(innermost: FrameType) -> bool:
    timeout = innermost.f_locals.get("timeout") if module_of(innermost) == "threading" else None
    return timeout is not None and timeout >= 0


def _holds_a_file(innermost: FrameType) -> bool:
    """Return whether a variable on a stack holds a file that is open for writing."""
    values = [value for frame in frames(innermost) for value in list(frame.f_locals.values())]
    return any(issubclass(type(value), _FILES) and _is_being_written(value) for value in values)


def _is_being_written(file: object) -> bool:
    with suppress(AttributeError, OSError, ValueError):
        if isinstance(file, io.IOBase):
            return file.writable() and file.fileno() > 2
        inner = vars(file).get("fp") or vars(file).get("fileobj")
        return inner is not None and _is_being_written(inner)
    return False

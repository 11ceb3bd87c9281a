"""After a fault, stops a main thread that would otherwise wait for ever. It ends no process."""

import _thread
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from mlxnan.cli import activity, stop_signal, streams

_TICK_SECONDS = 0.05
_QUIET_TICKS, _STUCK_TICKS, _NOTICE_TICKS = 10, 30, 200
_NOTICE = "mlxnan: the program is still cleaning up, or going on. Ctrl-C interrupts it.\n"


class Watchdog:
    """Signals the main thread in two cases, and never while a thread is seen to save.

    It has not been told of the fault, and no thread uses MLX or holds a file. Or all threads wait
    for one another, and then the signal ends only the wait.
    """

    def __init__(self, interrupt: Callable[[FrameType | None], None]) -> None:
        self._interrupt = interrupt
        self.main_knows = False
        self.evaluations = 0
        self.is_done = False
        self._seen: dict[int, tuple[FrameType, int]] = {}
        self._polling: set[int] = set()

    def start(self) -> None:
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
            is_in_script = activity.is_in_script(stacks.get(main))
            quiet = quiet + 1 if is_in_script and not self.main_knows and not is_busy else 0
            stuck = stuck + 1 if self._all_wait(stacks, main) else 0
            if (quiet >= _QUIET_TICKS or stuck >= _STUCK_TICKS) and not self.is_done:
                stop_signal.interrupt_main(self._interrupt)
                quiet = stuck = 0
            if (ticks := ticks + 1) == _NOTICE_TICKS:
                streams.write(_NOTICE)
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
        """One wait with a timeout is a pause. A second in a row is a loop that polls."""
        before, place = self._seen.pop(ident, None), (frame, frame.f_lasti)
        if not activity.waits(frame):
            self._polling.discard(ident)
            return False
        self._seen[ident] = place
        if not activity.has_timeout(frame):
            return before == place or ident in self._polling
        if before is not None and before[0] is not frame:
            self._polling.add(ident)
        return (ident in self._polling or not is_needed) and not activity.holds_a_file(frame)


def _may_be_saving(frame: FrameType) -> bool:
    if activity.waits(frame) and not activity.has_timeout(frame):
        return False
    return activity.is_in_mlx(frame) or activity.holds_a_file(frame)


def _is_joining_at_exit(frame: FrameType) -> bool:
    outermost = list(activity.frames(frame))[-1]
    return activity.module_of(outermost) in ("threading", "mlxnan.cli.launch")

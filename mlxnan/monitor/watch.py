"""`mlxnan.watch` and `mlxnan.allow`."""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any

from mlxnan.core.source import frames, is_own_frame, module_of
from mlxnan.core.tracebacks import hide_own_frames
from mlxnan.diagnose.fault import Fault
from mlxnan.graph.nodes import Evaluation
from mlxnan.history.sources import EvaluationHistory
from mlxnan.monitor.monitor import Block, Monitor, current
from mlxnan.monitor.output import say
from mlxnan.monitor.policy import Folder, NonFiniteError, OnNan, Policy
from mlxnan.record import patch
from mlxnan.record.state import allowing, thread
from mlxnan.silent.swallowers import may_swallow


class _ThreadFacts(threading.local):
    has_watched = False


_own = _ThreadFacts()


class Watcher(Monitor):
    """The monitor of one thread's blocks, which tasks may end in any order.

    It also checks the threads that have no block, since the blocks may hand them work.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._older = set(threading.enumerate())
        self._one_at_a_time = threading.RLock()
        self._open: dict[Block, list[NonFiniteError]] = {}  # with the errors of other threads
        self._recording = ExitStack()
        self._has_alarmed = self._is_over = False
        self.is_recording = False  # also between blocks

    def __call__(self, evaluation: Evaluation) -> None:
        with self._one_at_a_time:
            super().__call__(evaluation)
            if self._is_over:  # no block is left, at whose end they would be judged
                self._sound_suspects(self._suspects.take_tested())

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record between the blocks too, where nothing raises an alarm."""
        try:
            with patch.recording_with_others(self.recorder):
                self.is_recording = True
                yield
        finally:
            self.is_recording = False
            self.recorder.registry.clear()

    @contextmanager
    def block(self, policy: Policy, frame: FrameType, concludes: bool = True) -> Iterator[None]:
        """Send alarms to `policy` for a `with` statement in `frame`.

        Unless it `concludes`, its suspect values are not judged at its end.
        """
        _own.has_watched, ended_well = True, False
        errors: list[NonFiniteError] = []
        block = None
        try:
            if not self._open and not self.is_recording:
                self._recording.enter_context(patch.recording_with_others(self.recorder))
            with (self.run_under if concludes else self.under)(policy) as block:
                self._open[block] = errors
                yield
            if unseen := [error for error in errors if not _has_reached(error, frame)]:
                raise unseen[0]
            ended_well = True
        finally:
            self._open.pop(block, None)  # type: ignore[arg-type]
            if not self._open and not self.is_recording:
                self._end(policy, follows=ended_well and not self._has_alarmed)

    def _end(self, policy: Policy, follows: bool) -> None:
        with self._recording:
            if follows and (note := self.note_on_training()):
                say(note)
            self._history = EvaluationHistory()  # which lets go of the kept steps
            if follows:
                self.policy, self._is_over = policy, True
                patch.follow_leftovers(self.recorder, may_swallow)
            else:
                self.recorder.registry.clear()

    def current_block(self) -> Block | None:
        is_a_worker = not _own.has_watched and threading.current_thread() != threading.main_thread()
        newest = next(reversed(list(self._open)), None)
        return super().current_block() or (newest if is_a_worker else None)

    def policies(self) -> list[Policy]:
        if (block := self.current_block()) is None:
            return [self.policy] if self._is_over else []
        is_undisturbed = self._is_an_older_worker() and self._open.get(block)
        return [] if is_undisturbed else [block.policy]

    def _is_an_older_worker(self) -> bool:
        return super().current_block() is None and threading.current_thread() in self._older

    def sound(self, fault: Fault, evaluation: Evaluation | None, number: int) -> bool:
        """Keep a worker's error for the end of the block, in case nothing passes it on.

        A thread that is older than the block may have nothing to do with it, and so goes on.
        """
        self._has_alarmed |= bool(self.policies())
        try:
            return super().sound(fault, evaluation, number)
        except NonFiniteError as error:
            if _own.has_watched or (block := self.current_block()) not in self._open:
                raise
            self._open[block].append(error)
            if not self._is_an_older_worker() or (evaluation and not evaluation.values):
                raise
            return True
        finally:
            if self._is_over:
                self.recorder.registry.clear()


def _has_reached(error: BaseException, block: FrameType) -> bool:
    """Return whether an error was raised again in a block's frame, or in what that called."""
    return any(block in frames(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


@contextmanager
def watching(policy: Policy) -> Iterator[None]:
    """Check a block under a policy, as part of the recording that is under way if there is one."""
    monitor = current()
    if monitor is None and thread.recorder is not None:
        yield  # inside a trace of `mlxnan.compile`, which checks the results itself
    elif monitor is None or isinstance(monitor, Watcher):
        is_ours = isinstance(monitor, Watcher) and "recorder" in vars(thread)
        watcher = monitor if is_ours and isinstance(monitor, Watcher) else Watcher(policy)
        outside = (f for f in frames(sys._getframe()) if module_of(f) != "contextlib")
        with watcher.block(policy, next(f for f in outside if not is_own_frame(f))):
            yield
    else:
        with monitor.run_under(policy):
            yield


class _Watch(AbstractContextManager[None]):
    """What `watch` returns, for a `with` statement or to decorate a function."""

    def __init__(self, policy: Policy) -> None:
        self._block = watching(policy)

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        try:
            return self._block.__exit__(*error)
        except NonFiniteError as alarm:
            hide_own_frames(alarm)
            raise

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A bare `@watch` has taken the function for `on_nan`, and this is a call of that function.
        is_a_function = len(args) == 1 and callable(args[0]) and not isinstance(args[0], dict)
        if kwargs or not is_a_function:  # an `nn.Module` is a dict
            raise TypeError("to decorate a function, write @mlxnan.watch(), with the parentheses")
        return self._block(args[0])


def watch(
    on_nan: OnNan = "raise", strict: bool = True, capture: Folder = None
) -> AbstractContextManager[None]:
    """Check what a `with` block computes, eager or compiled, and in the threads that work for it.

    Args:
        on_nan: "raise", "warn" (once for each origin), "skip" (warn, and undo each bad training
            step), or a function that takes the `Report`.
        strict: False leaves out the silent faults, such as a bad index or a swallowed NaN.
        capture: A folder in which to save a failing evaluation.

    Example:
        >>> with mlxnan.watch(on_nan=lambda report: print(report.headline)):
        ...     mx.eval(mx.log(mx.array(-1.0)))
        NaN in log
    """
    return _Watch(Policy(on_nan, capture, strict))


def allow() -> AbstractContextManager[None]:
    """Declare that non-finite values made in a `with` block are meant, and raise no alarm.

    Example:
        >>> with mlxnan.watch(), mlxnan.allow():
        ...     print(mx.isnan(mx.log(mx.array(-1.0))).item())
        True
    """
    return allowing(True)

"""Stops a program after a fault, without cutting short what it does to clean up.

A stop is an exception, so `finally` blocks and exit handlers run, for as long as they take. A
thread gets one when it evaluates something harmful, or shows that it goes on with its work.
"""

import dis
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, NoReturn

from mlxnan.cli import process
from mlxnan.cli.watchdog import Watchdog, is_in_script
from mlxnan.core import threads
from mlxnan.core.source import frames, is_own_frame, module_of
from mlxnan.diagnose.fault import results_with_nan
from mlxnan.diagnose.silent_faults import inspection_of
from mlxnan.graph.nodes import Evaluation, Node
from mlxnan.graph.ops import REVERSE_MODE
from mlxnan.graph.walk import walk

_MOST_TRAINING_STEPS = 2  # a save may have to evaluate those that were still lazy
_SPARE_ROUNDS = 20
_MOST_CATCHES = 5
_CALM_TICKS = 4
# What a save does to one array, as often as it likes: in slices, or in another dtype.
_COPIES = ("__getitem__", "astype", "reshape", "flatten", "view", "contiguous", "slice", "split")

ThreadStack = tuple[int, tuple[tuple[str, int], ...]]  # a thread, and its stack


class Stopped(SystemExit):
    """Unwinds the program quietly. `except Exception` does not catch it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return SystemExit, self.args  # a worker sends it to a parent that may not have mlxnan


class Stopper:
    """Raises `Stopped` in each thread of a program that goes on after a fault."""

    def __init__(self, on_caught: Callable[[], None] | None = None) -> None:
        """In a child, `on_caught` is called once the stop has been caught and dealt with."""
        self._on_caught, self._calm_ticks = on_caught, 0
        self.status: int | None = None  # set once the program is to stop
        self._watchdog = Watchdog(self._interrupt, self._tick)
        self._watchdog.gives_notice = on_caught is None
        self._fault: ThreadStack | None = None
        self._most_rounds = 0
        self._rounds: Counter[ThreadStack] = Counter()
        self._steps: Counter[int] = Counter()
        self._differentiated: dict[int, Node] = {}
        self._catches: Counter[int] = Counter()
        self._workers: list[threading.Thread] = []

    def stop(self, status: int, live_arrays: int) -> NoReturn:
        """Stop this thread, and the others when they are next seen at work or stuck."""
        self.status, self._fault = status, _thread_stack()
        self._most_rounds = live_arrays + _SPARE_ROUNDS
        threading.excepthook = _unless_stopped(threading.excepthook)
        sys.unraisablehook = _unless_stopped(sys.unraisablehook)
        if self._on_caught is not None and (pool := sys.modules.get("multiprocessing.pool")):
            # A worker sends back only an `Exception`, and its pool waits for ever for a lost task.
            vars(pool)["Exception"] = (Exception, Stopped)
        self._watchdog.start()
        self._raise()

    def _tick(self, goes_on: bool) -> None:
        handled = sys._current_exceptions().values()
        errors = [each[1] if isinstance(each, tuple) else each for each in handled]  # before 3.12
        is_calm = goes_on and not any(map(_comes_of_a_stop, errors))
        self._calm_ticks = self._calm_ticks + 1 if is_calm else 0
        if self._calm_ticks == _CALM_TICKS and self._on_caught is not None:
            self._on_caught()

    def see(self, evaluation: Evaluation) -> None:
        """Let an evaluation pass if it may be part of a save."""
        self._watchdog.evaluations += 1
        if self._goes_on(evaluation):
            self._leave_loops(sys._getframe())
            self._raise()
        if _is_harmful(evaluation):
            self._raise()

    def _goes_on(self, evaluation: Evaluation) -> bool:
        """Return whether a thread trains, is back at the fault, or computes more than a save."""
        place, nodes = _thread_stack(), evaluation.graph.nodes
        steps = {id(n): n for n in nodes if id(n) not in self._differentiated and _has_gradient(n)}
        if steps:
            self._differentiated |= steps
            self._steps[place[0]] += 1
            if self._steps[place[0]] > _MOST_TRAINING_STEPS:
                return True
        if _is_cleaning_up():
            return False
        if any(node.op.rpartition(".")[2] not in _COPIES for node in nodes):
            self._rounds[place] += 1
        return place == self._fault or self._rounds[place] > self._most_rounds

    def _interrupt(self, frame: FrameType | None) -> None:
        if self.status is None or self._watchdog.is_done:
            return
        # An interrupted `join` makes some Pythons take the thread for ended, and not wait for it.
        is_first = not self._watchdog.main_knows and is_in_script(sys._getframe())
        self._workers = [t for t in threading.enumerate() if not t.daemon] if is_first else []
        if not is_first and not _is_cleaning_up():
            self._leave_loops(frame)
        self._raise()

    def _raise(self) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            self._watchdog.main_knows = True
        raise Stopped(self.status)

    def _leave_loops(self, innermost: FrameType | None) -> None:
        """Raise again where a loop that catches the stop jumps back, outside its `try`."""
        self._catches[threading.get_ident()] += 1
        stack = [f for f in frames(innermost) if _is_the_programs(f)]
        turns = {frame.f_code: _backward_jumps(frame.f_code) for frame in stack}

        def trace(frame: FrameType, event: str, argument: Any) -> Any:
            is_turning = event == "opcode" and frame.f_lasti in turns[frame.f_code]
            if is_turning and not _is_handling_a_stop():
                self._stop_loop()
            return trace

        for frame in stack:
            frame.f_trace, frame.f_trace_opcodes = trace, True
        sys.settrace(lambda frame, event, argument: None)

    def _stop_loop(self) -> None:
        if self._catches[threading.get_ident()] > _MOST_CATCHES:  # an outer loop catches that too
            if threading.current_thread() is threading.main_thread():
                process.exit_from_here(self.status or 0)
            threads.park()
        self._raise()

    def end(self) -> None:
        """Wait for the threads that the main one was joining when it was stopped."""
        with suppress(Stopped):  # they wait for ever
            while set(self._workers) & set(threading.enumerate()) - {threading.current_thread()}:
                threading.Event().wait(0.05)
        self._watchdog.is_done = True
        if self.status is not None:
            process.flush_files()


def _backward_jumps(code: CodeType) -> set[int]:
    """Return where Ctrl-C may land in a loop, so that an outer `finally` is sure to cover it."""
    jumps = [part for part in dis.get_instructions(code) if "JUMP" in part.opname]
    return {p.offset for p in jumps if p.argval <= p.offset and "NO_INTERRUPT" not in p.opname}


def _thread_stack() -> ThreadStack:
    stack = [frame for frame in frames(sys._getframe()) if not is_own_frame(frame)]
    return threading.get_ident(), tuple((f.f_code.co_filename, f.f_lineno) for f in stack)


def _is_the_programs(frame: FrameType) -> bool:
    """Return whether a frame is the user's. Python's own loops pass a stop on."""
    package = module_of(frame).partition(".")[0]
    return not is_own_frame(frame) and package not in sys.stdlib_module_names


def _is_cleaning_up() -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    return _is_handling_a_stop() or (is_main and not is_in_script(sys._getframe()))


def _is_handling_a_stop() -> bool:
    return _comes_of_a_stop(sys.exc_info()[1])


def _comes_of_a_stop(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, Stopped):
        error = error.__context__
    return error is not None


def _has_gradient(node: Node) -> bool:
    return any(part.op in REVERSE_MODE for part in walk([node]))


def _is_harmful(evaluation: Evaluation) -> bool:
    """Return whether an evaluation has a fault. One without values must not run."""
    inspection = inspection_of(evaluation)
    if not evaluation.values or (inspection and inspection.first_swallowed()):
        return True
    return bool(results_with_nan(evaluation.bad_values()))


def _unless_stopped(hook: Callable[[Any], object]) -> Callable[[Any], object]:
    return lambda failure: isinstance(failure.exc_value, Stopped) or hook(failure)

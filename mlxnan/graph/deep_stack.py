"""Runs work on a large stack, for MLX's recursion.

Its transforms and its exporter take a C frame for each op of a chain, and an ordinary stack ends,
with the process, somewhere past 30,000 of them.
"""

import _thread
import threading
from collections.abc import Callable
from typing import TypeVar

from mlxnan.core import interrupts, threads

T = TypeVar("T")

_STACK_BYTES = 512 << 20  # of address space. Only what is used takes memory.
_STACK_SIZE_LOCK = _thread.allocate_lock()

# What the work sees of these is what its caller does.
CARRIED: list[threading.local] = []


def on_a_deep_stack(work: Callable[[], T]) -> T:
    """Return `work()`, run on a bare thread that the program's `threading` does not list."""
    results: list[T] = []
    errors: list[BaseException] = []
    states = [(local, dict(vars(local))) for local in CARRIED]
    done = _thread.allocate_lock()
    done.acquire()

    def run() -> None:
        try:
            threads.note_use()
            for local, state in states:
                vars(local).update(state)
            results.append(work())
        except BaseException as error:
            errors.append(error)
        finally:
            done.release()

    with _STACK_SIZE_LOCK:
        usual = _thread.stack_size(_STACK_BYTES)
        try:
            _thread.start_new_thread(run, ())
            started = True
        except RuntimeError as error:  # Python starts no thread while it shuts down
            interrupts.pass_on(error)
            started = False
        finally:
            _thread.stack_size(usual)
    if not started:
        run()
    done.acquire()
    if errors:
        raise errors.pop()
    return results.pop()

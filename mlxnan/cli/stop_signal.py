"""The signal by which another thread interrupts the main one."""

import signal
import threading
from collections.abc import Callable
from types import FrameType

# Hardly any program uses it, and it does nothing by default.
_SIGNAL = signal.SIGURG
_handlers: list[Callable[[FrameType | None], None]] = []


def reserve() -> None:
    """Take the signal. Only the main thread may, so it cannot wait until there is a fault."""
    signal.signal(_SIGNAL, _handle)


def _handle(number: int, frame: FrameType | None) -> None:
    if _handlers:
        _handlers.pop()(frame)


def interrupt_main(handler: Callable[[FrameType | None], None]) -> None:
    """Have the main thread call `handler`, even out of a wait."""
    _handlers[:] = [handler]
    signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

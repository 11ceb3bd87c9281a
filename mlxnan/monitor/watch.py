"""`mlxnan.watch` and `mlxnan.allow`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from mlxnan.monitor.monitor import Monitor, current, running
from mlxnan.monitor.policy import Folder, OnNan, Policy
from mlxnan.record.state import setting, thread


@contextmanager
def _watching(policy: Policy) -> Iterator[None]:
    monitor = current()
    if monitor is None and thread.recorder is not None:
        yield  # inside a trace of `mlxnan.compile`, which checks the results itself
        return
    with running(Monitor(policy)) if monitor is None else monitor.under(policy):
        yield


def watch(
    on_nan: OnNan = "raise", strict: bool = False, capture: Folder = None
) -> AbstractContextManager[None]:
    """Check every result that this thread evaluates in a `with` block, eager or compiled.

    `on_nan` is "raise", "warn" (once per origin), or a function that takes the report. With
    `strict`, an index out of range and a NaN that an op such as argmax swallows are alarms too.
    """
    return _watching(Policy(on_nan, capture, strict))


def allow() -> AbstractContextManager[None]:
    """Declare that non-finite values made in a `with` block are meant, and raise no alarm."""
    return setting(allowed=True)

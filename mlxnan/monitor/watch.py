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

    Args:
        on_nan: "raise", "warn" (once for each origin), or a function that takes the `Report`.
        strict: Also check for silent faults: an index out of range, or NaN that an op swallows.
        capture: A folder in which to save a failing evaluation.

    Example:
        >>> with mlxnan.watch(on_nan=lambda report: print(report.headline)):
        ...     mx.eval(mx.log(mx.array(-1.0)))
        NaN in log
    """
    return _watching(Policy(on_nan, capture, strict))


def allow() -> AbstractContextManager[None]:
    """Declare that non-finite values made in a `with` block are meant, and raise no alarm.

    Example:
        >>> with mlxnan.watch(), mlxnan.allow():
        ...     print(mx.isnan(mx.log(mx.array(-1.0))).item())
        True
    """
    return setting(allowed=True)

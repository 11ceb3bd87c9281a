"""The blocks in which mlxnan survives an exception: one of its own, or a refusal by MLX."""

from types import TracebackType

import numpy as np

from mlxnan import compat
from mlxnan.core import interrupts
from mlxnan.failures import warn_once

# MLX has no class of its own for an op that lacks a dtype, a shape or a device.
REFUSALS = (TypeError, ValueError, RuntimeError)


class Containment:
    """Ends its block on an exception of the given classes, and keeps that as `error`.

    An exception from one of the program's signal handlers always passes. Inside the block numpy
    computes with NaN and Inf in silence, whatever the program has asked of it.
    """

    def __init__(self, classes: tuple[type[Exception], ...], stage: str | None) -> None:
        self._classes, self._stage = classes, stage
        self._numpy_settings = np.errstate(all="ignore")
        self.error: Exception | None = None

    def __enter__(self) -> "Containment":
        self._numpy_settings.__enter__()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        self._numpy_settings.__exit__(None, None, None)
        interrupts.raise_undelivered()
        if error is None:
            return False
        interrupts.pass_on(error)
        if not isinstance(error, self._classes):
            return False
        compat.finish_failed_evaluation()
        if self._stage is not None:
            warn_once(self._stage, error)
        self.error = error.with_traceback(None)  # whose frames hold the arrays of a replay
        return True


def contained(stage: str) -> Containment:
    """Survive any failure in a block, and warn once that `stage` failed."""
    return Containment((Exception,), stage)


def suppressed(*classes: type[Exception]) -> Containment:
    """Survive the given exceptions in a block, with no warning."""
    return Containment(classes, None)

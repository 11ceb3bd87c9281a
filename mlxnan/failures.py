"""How mlxnan tells of its own faults without stopping the program."""

import sys
import warnings

from mlxnan.core import interrupts
from mlxnan.core.source import is_own_frame

_warned: set[str] = set()


def forget_warnings() -> None:
    """Start a new run, in which each stage may warn again."""
    _warned.clear()


def warn_once(stage: str, error: Exception) -> None:
    """Say, once for each run and stage, that it failed. An error of the program's is raised."""
    interrupts.pass_on(error)
    if stage not in _warned:
        _warned.add(stage)
        warn(f"{stage} failed ({type(error).__name__}: {error}). Please report this.")


def warn(message: str) -> None:
    """Issue a warning that does not stop even a program that makes errors of warnings."""
    try:
        warnings.warn(f"mlxnan: {message}", RuntimeWarning, stacklevel=level_of_the_program())
    except RuntimeWarning as warning:
        warnings.showwarning(warning, RuntimeWarning, __file__, 0, line="")


def first_line(error: Exception) -> str:
    """Return an error as part of a sentence."""
    return str(error).partition("\n")[0] or type(error).__name__


def level_of_the_program() -> int:
    """Return the `stacklevel` at which the caller's warning points at the program's own line."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and is_own_frame(frame):
        frame, level = frame.f_back, level + 1
    return level

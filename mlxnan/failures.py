"""How mlxnan tells of its own faults without stopping the program."""

import sys
import warnings

from mlxnan.core import interrupts

_warned: set[str] = set()


def warn_once(stage: str, error: Exception) -> None:
    """Say, once per process and stage, that it failed. An error of the program's is raised."""
    interrupts.pass_on(error)
    if stage not in _warned:
        _warned.add(stage)
        warn(f"{stage} failed ({type(error).__name__}: {error}). Please report this.")


def warn(message: str) -> None:
    """A warning that does not stop even a program that makes errors of warnings."""
    try:
        warnings.warn(f"mlxnan: {message}", RuntimeWarning, stacklevel=level_of_the_program())
    except RuntimeWarning as warning:
        warnings.showwarning(warning, RuntimeWarning, __file__, 0, line="")


def first_line(error: Exception) -> str:
    """An error as part of a sentence."""
    return str(error).partition("\n")[0] or type(error).__name__


def level_of_the_program() -> int:
    """The `stacklevel` at which the caller's warning points at the program's own line."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("mlxnan."):
        frame, level = frame.f_back, level + 1
    return level

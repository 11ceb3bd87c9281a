"""How mlxnan tells of its own faults without stopping the program."""

import warnings

_warned: set[str] = set()


def warn_once(stage: str, error: Exception) -> None:
    """Say, once per process and stage, that it failed."""
    if stage not in _warned:
        _warned.add(stage)
        message = f"mlxnan: {stage} failed ({type(error).__name__}: {error}). Please report this."
        warnings.warn(message, RuntimeWarning, stacklevel=2)

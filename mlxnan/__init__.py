"""The NaN debugger for MLX. Only the names in `__all__` are public."""

from mlxnan import backend as _backend  # noqa: F401  # first, for its error when MLX has none
from mlxnan.guard.explaining import explain
from mlxnan.guard.guarded import compile
from mlxnan.guard.loading import Capture, load
from mlxnan.guard.policy import NonFiniteError
from mlxnan.guard.watcher import allow, watch
from mlxnan.report.whole import Report
from mlxnan.scanning.in_memory import scan

__all__ = [
    "Capture",
    "NonFiniteError",
    "Report",
    "allow",
    "compile",
    "explain",
    "load",
    "scan",
    "watch",
]

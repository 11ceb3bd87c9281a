"""What can be said of arrays alone: which values are not finite, and whether two arrays agree.

In: arrays. Out: flags, masks and `Statistics`. Read `paths.py` first: it picks the Metal kernels,
the CPU or plain MLX ops for each check.
"""

from mlxnan.checks.blocks import Statistics
from mlxnan.checks.paths import (
    SelfCheck,
    any_nan,
    any_nonfinite,
    gains_by_lazy_flags,
    lazy_flags,
    nonfinite,
    scan_path,
    self_check,
    statistics,
    statistics_of_each,
)

__all__ = [
    "SelfCheck",
    "Statistics",
    "any_nan",
    "any_nonfinite",
    "gains_by_lazy_flags",
    "lazy_flags",
    "nonfinite",
    "scan_path",
    "self_check",
    "statistics",
    "statistics_of_each",
]

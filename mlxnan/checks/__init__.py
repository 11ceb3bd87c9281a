"""Counts and ranges of arrays, by Metal kernels, on the CPU, or by plain MLX ops."""

from mlxnan.checks.paths import first_out_of_range, nonfinite, scan_path, self_check, statistics
from mlxnan.checks.selfcheck import SelfCheck
from mlxnan.checks.summary import Statistics

__all__ = [
    "SelfCheck",
    "Statistics",
    "first_out_of_range",
    "nonfinite",
    "scan_path",
    "self_check",
    "statistics",
]

"""The NaN debugger for MLX. Only the names in `__all__` are public.

A program goes in through `compile`, `watch` or `explain`, and a `Report` comes out.
Read `monitor/alarm.py` first, and then `diagnose/`.

PYTEST_DONT_REWRITE, or pytest warns under `mlxnan bisect` that its plugin is imported already.
"""

import os as _os
import sys as _sys

__all__ = [
    "Capture",
    "NonFiniteError",
    "Report",
    "allow",
    "apply_plan",
    "compare",
    "compile",
    "explain",
    "load",
    "scan",
    "watch",
]

TYPE_CHECKING = False  # not from `typing`, in case the current folder has a file of that name


def _is_our_command() -> bool:
    if "_is_in_a_child" in globals():  # set by cli/startup.py
        return True
    if _sys.argv[:1] == ["-m"]:
        return _sys.orig_argv[-len(_sys.argv)].removeprefix("-m") == "mlxnan"
    return bool(_sys.argv) and _os.path.basename(_sys.argv[0]) == "mlxnan"


def load_ipython_extension(shell: object) -> None:
    """Watch every later cell. IPython calls this for `%load_ext mlxnan`."""
    from mlxnan.plugins import ipython

    ipython.load(shell)


def unload_ipython_extension(shell: object) -> None:
    """Stop that. IPython calls this for `%unload_ext mlxnan`."""
    from mlxnan.plugins import ipython

    ipython.unload()


# The command leaves MLX and numpy for the program to import, after it has set their variables.
if TYPE_CHECKING or "mlxnan.backend" in _sys.modules or not _is_our_command():
    from mlxnan import backend as _backend  # noqa: F401  # first, for its error when MLX has none
    from mlxnan.core import notebook as _notebook
    from mlxnan.monitor.capture import Capture, load
    from mlxnan.monitor.compile import compile
    from mlxnan.monitor.explain import explain
    from mlxnan.monitor.policy import NonFiniteError
    from mlxnan.monitor.watch import allow, watch
    from mlxnan.planning.apply import apply_plan
    from mlxnan.porting.compare import compare
    from mlxnan.report.report import Report
    from mlxnan.scanning.in_memory import scan

    if _notebook.shell() is not None:
        from mlxnan.plugins import ipython as _ipython

        _ipython.add_magic(_notebook.shell())
else:

    def __getattr__(name):
        """Run this file again with MLX loaded, for a program under the command that uses us too."""
        if name not in __all__:
            raise AttributeError(f"module 'mlxnan' has no attribute {name!r}")
        __import__("mlxnan.backend")
        __spec__.loader.exec_module(_sys.modules[__name__])
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})

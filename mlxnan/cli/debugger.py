"""`--pdb`: Python's debugger, with the arrays of the failing evaluation at hand."""

import pdb
import sys

import mlx.core as mx

import mlxnan
from mlxnan.graph.nodes import Window
from mlxnan.guard.loading import Inside
from mlxnan.report.data import Report

_HELP = (
    "mlxnan: at hand are report, inputs, value('file.py:41'), value('layers.0'), values(...), "
    "gradient(...) and gradients(...). `up` leads to the program's frames, and `q` ends."
)


def open_on(report: Report, window: Window) -> None:
    """Returns when the user leaves the debugger."""
    inside = Inside(window.graph)
    names = {name: getattr(inside, name) for name in ("value", "values", "gradient", "gradients")}
    names |= {"report": report, "inputs": inside.inputs, "capture": inside}
    print(_HELP, file=sys.stderr)
    # A frame of its own, so that the names stay there whatever the user does at the prompt.
    exec(
        compile("_interact()", "<mlxnan>", "exec"),
        names | {"mx": mx, "mlxnan": mlxnan, "_interact": _interact},
    )


def _interact() -> None:
    # stdout belongs to the program. But pdb has line editing only when it uses stdout.
    debugger = pdb.Pdb(stdout=None if sys.stdout.isatty() else sys.stderr, nosigint=True)
    debugger.reset()
    try:
        debugger.interaction(sys._getframe(1), None)
    finally:
        sys.settrace(None)

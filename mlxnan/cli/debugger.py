"""`--pdb`: Python's debugger, with the arrays of the failing evaluation at hand."""

import pdb
import sys
from types import FrameType
from typing import Any

import mlx.core as mx

import mlxnan
from mlxnan.core.source import is_own_frame, module_of
from mlxnan.graph.nodes import Evaluation, Var
from mlxnan.monitor.capture import ValueLookup
from mlxnan.record import recorder
from mlxnan.report.report import Report

_HELP = (
    "mlxnan: at hand are report, inputs, value('file.py:41'), value('layers.0'), values(...), "
    "gradient(...) and gradients(...). `up` leads to the program's frames, and `q` ends."
)


def open_on(report: Report, evaluation: Evaluation, named: dict[Var, str] | None = None) -> None:
    """Open the debugger on a failing evaluation, and return when the user leaves it."""
    inside = ValueLookup(evaluation, recorder.variable_names() if named is None else named)
    names = {name: getattr(inside, name) for name in ("value", "values", "gradient", "gradients")}
    names |= {"report": report, "inputs": inside.inputs, "capture": inside}
    print(_HELP, file=sys.stderr)
    # A frame of its own, so that the names stay there whatever the user does at the prompt.
    exec(
        compile("_interact()", "<mlxnan>", "exec"),
        names | {"mx": mx, "mlxnan": mlxnan, "_interact": _interact},
    )


class _Debugger(pdb.Pdb):
    def get_stack(self, f: Any, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        """Leave out our own frames, so that one `up` is the program's line."""
        whole = super().get_stack(f, t)[0]
        stack = [(at, n) for at, n in whole if not is_own_frame(at) and module_of(at) != "runpy"]
        return stack, len(stack) - 1


def _interact() -> None:
    # stdout belongs to the program. But pdb has line editing only when it uses stdout.
    debugger = _Debugger(stdout=None if sys.stdout.isatty() else sys.stderr, nosigint=True)
    debugger.use_rawinput = sys.stdout.isatty()
    debugger.reset()
    try:
        debugger.interaction(sys._getframe(1), None)
    finally:
        sys.settrace(None)

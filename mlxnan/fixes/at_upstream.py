"""The fixes worth trying at the upstream op, where the operand went wrong."""

import math
from collections.abc import Iterator

import mlx.core as mx

from mlxnan.checks.dtypes import NARROW, dtype_name
from mlxnan.fixes import code
from mlxnan.fixes.candidates import Candidate
from mlxnan.graph import ops
from mlxnan.replay import edits
from mlxnan.replay.edits import Edit, Scope
from mlxnan.upstream.finding import Lead

_MASK = 1e4  # fits float16, with room for a score


def candidates(lead: Lead) -> Iterator[Candidate]:
    """Yield what takes the error away where it is made."""
    visit, old = lead.visit, dtype_name(lead.dtype)
    if visit is None:
        yield from _of_data(lead)
        return
    name, line = ops.display_name(visit.node), Scope.line_of(visit)
    if lead.cause == "wrap":
        new = "int32" if lead.dtype.size < 4 else "int64"
        edit = Edit(line, "widen integers", (old, new))
        yield Candidate(f"{name} in {new}", (edit,), code=code.dtype_changed(visit, old, new))
    elif lead.cause == "mask" and lead.constant is not None:
        smaller = math.copysign(_MASK, lead.constant)
        edit = Edit(line, "replace number", (lead.constant, smaller))
        typed = code.number_changed(visit, lead.constant, smaller)
        yield Candidate(f"{smaller:g} in place of {lead.constant:g}", (edit,), code=typed)
    elif lead.cause == "schedule":
        typed, edit = code.wrapped(visit, "mx.maximum({call}, 0)"), Edit(line, "clip", (0, None))
        yield Candidate("the schedule held at 0", (edit,), kind="guard", code=typed)
    elif lead.cause != "empty-selection" and lead.dtype in NARROW:
        title = "float32 in place of the cast" if name == "astype" else f"{name} in float32"
        typed = code.dtype_changed(visit, old, "float32")
        yield Candidate(title, (edits.cast(NARROW, mx.float32, line),), code=typed)


def _of_data(lead: Lead) -> Iterator[Candidate]:
    """Yield the data in float32, if the program rounded its own numbers to 16 bits."""
    given = lead.graph.inputs.get(lead.var)
    if given is None or given.literal is None or lead.dtype not in NARROW or lead.cause == "data":
        return
    call, typed = code.at_frame(given.site.frame), code.Code("mx.array(x, mx.float32)")
    if call is not None:
        typed = call.in_line(f"mx.array({call.operand(0)}, mx.float32)")
    inputs = {lead.var: mx.array(given.literal, mx.float32)}
    yield Candidate("the data in float32", (), code=typed, inputs=inputs)

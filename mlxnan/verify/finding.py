"""An op that may be wrong, and the report of one that is."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxnan import compat
from mlxnan.checks.blocks import unravel
from mlxnan.checks.dtypes import dtype_name, to_numpy
from mlxnan.core.source import Place
from mlxnan.graph.ops import display_name
from mlxnan.graph.walk import Visit
from mlxnan.report.report import Report
from mlxnan.report.sections.verify import Cause, Difference, Wrong
from mlxnan.report.words import number


@dataclass(frozen=True)
class OpError:
    """The runs of one op that are further from the reference than rounding explains."""

    cause: Cause
    visits: tuple[Visit, ...]
    difference: Difference  # in the first of them
    backward: bool = False
    is_exact: bool = False  # it gives integers, of which each counts


def difference(array: mx.array, reference: mx.array, share: float = 0.0) -> Difference:
    """Return where arrays differ most, and count those off by over `share` of the largest value."""
    dtype, shape = dtype_name(array.dtype), tuple(array.shape)
    if array.shape != reference.shape:
        shapes = (f"of shape {list(x.shape)}" for x in (array, reference))
        return Difference(dtype, shape, array.size, (), *shapes)
    a, b = to_numpy(array), to_numpy(reference)
    wide = np.result_type(a, b, np.float64)
    gap = np.nan_to_num(abs(a.astype(wide) - b.astype(wide)), nan=0, posinf=0)
    room = share * np.nan_to_num(abs(b.astype(wide)), nan=0, posinf=0).max()
    if not gap.any():
        gap, room = (np.signbit(a.real) != np.signbit(b.real)) & (a == b), 0.0
    index = unravel(int(gap.argmax()), shape)
    values = [x[index].item() for x in (a, b)]
    spelled = [_spelled(x) for x in values]
    if spelled[0] == spelled[1]:
        spelled = [f"{x:.9g}" for x in values]
    return Difference(dtype, shape, int((gap > room).sum()), index, *spelled)


def _spelled(value: complex) -> str:
    if isinstance(value, int):
        return str(value) if isinstance(value, bool) else f"{value:,}"
    return number(value)


def place_of(visit: Visit, found: Difference, backward: bool = False) -> Place:
    """Return the place of an op's wrong values."""
    site = visit.site
    return Place(
        display_name(visit.node),
        "wrong",
        "backward" if backward else visit.phase,
        site.module_name,
        None,
        site.stack,
        found.dtype,
        found.shape,
        found.count,
        found.index,
        found.value,
        part="gradient" if backward else "value",
    )


def report_of(place: Place, wrong: Wrong, when: str) -> Report:
    """Return the report of an op that gives a wrong finite value."""
    return Report(
        True,
        wrong.headline(place, compat.platform_name()),
        when,
        origin=place,
        why=wrong.why(place),
        compile_only=wrong.against == "uncompiled",
        inside_op=wrong.cause in ("inexact", "device"),
        sections=(wrong,),
    )

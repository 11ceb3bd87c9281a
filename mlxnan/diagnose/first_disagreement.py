"""Names the first op on which two devices, or two versions of MLX, disagree."""

import math

import mlx.core as mx

from mlxnan import checks
from mlxnan.captures.schema import ArrayOfOp, Contents, RangeSummary, SavedOp
from mlxnan.checks import compare, masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.core.source import Place
from mlxnan.graph import trees
from mlxnan.graph.nodes import Evaluation, Var
from mlxnan.graph.ops import display_name
from mlxnan.graph.walk import Visit
from mlxnan.replay.one_op import element, run_alone
from mlxnan.replay.tapped_run import TappedRun
from mlxnan.replay.taps import LazyTaps
from mlxnan.report.sections.what_if import Disagreement
from mlxnan.report.words import counted, number

_MOST_SUMMARIES = 10_000


def evidence(
    tapped: TappedRun, origin: Place
) -> tuple[SavedOp | None, dict[ArrayOfOp, RangeSummary]]:
    """Return what a capture stores, so that another machine can tell where it differs."""
    at = next((i for i in sorted(tapped.bad) if _is_origin(tapped, i, origin)), None)
    if at is None:
        return None, {}
    before = [i for i in sorted(tapped.ancestors([at], tapped.values)) if _is_compared(tapped, i)]
    found = _summaries(tapped, before[-_MOST_SUMMARIES:])
    ranges = {_array_of(tapped, i): found[i] for i in sorted(found)}
    return _saved_op(tapped, at, origin), ranges


def _is_compared(tapped: TappedRun, i: int) -> bool:
    return tapped.taps[i].is_computed and masks.is_float(tapped.layouts[i])


def _is_origin(tapped: TappedRun, i: int, origin: Place) -> bool:
    tap = tapped.taps[i]
    if tap.visit is None or not tap.is_computed or tapped.layouts[i].shape != origin.shape:
        return False
    site = tap.visit.site
    found = display_name(tap.visit.node), site.stack, site.module_name
    return (
        found == (origin.op, origin.stack, origin.module)
        and tap.backward == (origin.phase == "backward")
        and bool(masks.bad(tapped.values.marks(i)[origin.index]))
    )


def _array_of(tapped: TappedRun, i: int) -> ArrayOfOp:
    tap = tapped.taps[i]
    assert tap.visit is not None
    return ArrayOfOp(tuple(v.node for v in tap.visit.ancestry()), tap.position, tap.derivative)


def _summaries(tapped: TappedRun, taps: list[int]) -> dict[int, RangeSummary]:
    return {
        i: RangeSummary(found.nan + found.posinf + found.neginf, found.finite_min, found.finite_max)
        for piece in tapped.values.stream(taps)
        for i, found in zip(piece, checks.statistics_of_each(list(piece.values())), strict=True)
    }


def _saved_op(tapped: TappedRun, i: int, origin: Place) -> SavedOp | None:
    """Return the op with its arrays, or None if alone it cannot give them."""
    found = element(tapped, i, origin.index)
    if found is None or found.node.op == "opaque" or found.derivative not in ((), ("vjp",)):
        return None
    operands = trees.arrays(found.call)
    if len(operands) != len(found.node.inputs):
        return None
    if found.derivative and (found.arriving is None or len(found.node.outputs) > 1):
        return None
    return SavedOp(_array_of(tapped, i), operands, found.arriving, found.array)


def with_capture(contents: Contents) -> Disagreement | None:
    """Return the first difference from the stored op, or else from the stored ranges."""
    if saved := contents.witness:
        node, position = saved.port.nodes[0], saved.port.position
        again = run_alone(node, trees.fill(node.template, saved.operands), position, saved.arriving)
        if found := _between(saved.port, saved.result, again):
            return found
    tapped = TappedRun(contents.evaluation.graph, _wanted(contents.evaluation))
    here = {_array_of(tapped, i): i for i in tapped.values if _is_compared(tapped, i)}
    now = _summaries(tapped, [here[port] for port in contents.fingerprints if port in here])
    for port, there in contents.fingerprints.items():
        if (i := here.get(port)) is not None and _differ(there, now[i], tapped.layouts[i].dtype):
            return _disagreement(port, None, _spell(there), _spell(now[i]))
    return None


def _wanted(evaluation: Evaluation) -> list[Var]:
    return [value.var for value in evaluation.values]


def between(failing: Evaluation, other: Evaluation) -> Disagreement | None:
    """Return the first op of `other` that differs when it is given `failing`'s operands."""
    tapped = TappedRun(failing.graph, _wanted(failing))
    observed, given = tapped.values.lazily(tapped.values), {}

    def pin(i: int, array: mx.array) -> mx.array:
        if i in observed and tapped.taps[i].is_computed:
            given[i] = array
        return observed.get(i, array)

    LazyTaps(other.graph, _wanted(other), pin).close()
    pairs = {i: (observed[i], given.pop(i)) for i in sorted(given)}
    observed.clear()  # so that each is freed once it has been compared
    found = (_between(_array_of(tapped, i), *pairs.pop(i)) for i in list(pairs))
    return next(filter(None, found), None)


def _between(port: ArrayOfOp, there: mx.array, here: mx.array) -> Disagreement | None:
    if (there.shape, there.dtype) != (here.shape, here.dtype):
        kinds = [f"{dtype_name(x.dtype)} {list(x.shape)}" for x in (there, here)]
        return _disagreement(port, (), *kinds)
    wrong, bad = compare.differing(here, there), masks.bad(there) | masks.bad(here)
    wrong = wrong & bad if (wrong & bad).any() else wrong
    if not wrong.any():
        return None
    index = masks.first(wrong, 1)[1]
    return _disagreement(port, index, number(there[index].item()), number(here[index].item()))


def _differ(there: RangeSummary, here: RangeSummary, dtype: mx.Dtype) -> bool:
    a, b = ([end or 0.0 for end in side[1:]] for side in (there, here))
    room = compare.tolerance(dtype) * max(map(abs, a))
    close = all(math.isclose(x, y, abs_tol=room) for x, y in zip(a, b, strict=True))
    return there.nonfinite != here.nonfinite or not close


def _spell(found: RangeSummary) -> str:
    parts = [counted(found.nonfinite, "non-finite value")] if found.nonfinite else []
    if found.low is not None and found.high is not None:
        parts.append(f"values from {number(found.low)} to {number(found.high)}")
    return " and ".join(parts) or "no values"


def _disagreement(
    port: ArrayOfOp, index: tuple[int, ...] | None, there: str, here: str
) -> Disagreement:
    visit = None
    for node in reversed(port.nodes):
        visit = Visit(node, visit)
    assert visit is not None
    return Disagreement(
        op=display_name(visit.node),
        phase="backward" if "vjp" in port.derivative else "forward",
        frame=visit.site.frame,
        module=visit.site.module_name,
        index=index,
        there=there,
        here=here,
    )

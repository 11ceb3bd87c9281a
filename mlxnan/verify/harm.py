"""Finds what an op's error does to the results, by replays that differ in that op alone.

All other ops run in float32, so that ordinary rounding plays no part. Every replay takes the
reference's argmax and sort order, so that a near tie cannot magnify the error.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from mlxnan.checks import compare, masks
from mlxnan.checks.dtypes import NARROW
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.core import budget
from mlxnan.graph import devices, ops, trees
from mlxnan.graph.nodes import Call, Var
from mlxnan.graph.walk import Visit
from mlxnan.replay.edits import ACTIONS
from mlxnan.replay.interpreter import Run, replay
from mlxnan.report.sections.verify import Difference
from mlxnan.verify.finding import OpError, difference
from mlxnan.verify.flow import Flow
from mlxnan.verify.rounding import ROUNDINGS, coarsest, gap_and_scale, jittered
from mlxnan.verify.runs import (
    CPU,
    in_vmap,
    is_fixed,
    run_op,
    with_wide_floats,
    with_wide_integers,
)

_HARMFUL = 0.1  # of an array's largest value
_SMALLEST_FLOAT16 = 2.0**-24
_MOST_WITNESSES = 64

Outputs = list[mx.array]
AtTheOp = Callable[[Visit, Call, Run], Outputs]
_as_recorded: AtTheOp = ACTIONS["cast back"]


@dataclass
class _Replay:
    """The lazy arrays of one replay."""

    results: dict[Hashable, mx.array] = field(default_factory=dict)  # and what an argmax is given
    choices: dict[Visit, Outputs] = field(default_factory=dict)
    witnesses: dict[Visit, mx.array] = field(default_factory=dict)


def harm(
    flow: Flow, error: OpError, errors: list[OpError], results: list[Var]
) -> Difference | None:
    """Return what one of the errors does to a result, if that is more than rounding would."""
    if error.cause == "wrap":
        # One wrap may undo another, as when differences of bytes are added up again.
        wraps = [visit for each in errors if each.cause == "wrap" for visit in each.visits]
        together = _of_wraps(flow, wraps, results)
        return together and _of_wraps(flow, error.visits, results)
    trial = _Trial(flow, error, results)
    right = trial.replay(trial.wide, None)
    wrong = trial.replay(_as_recorded, right)
    tolerance = compare.tolerance(error.visits[0].node.outputs[0].dtype)
    if error.cause != "collapse":
        share = tolerance if error.cause == "stall" else _HARMFUL
        return _first_harmed(wrong, right, share, rounded=trial.replay(trial.rounded, right))
    if error.is_exact:
        return _first_harmed(wrong, right, _HARMFUL, is_exact=True)
    # Positions are rounded correctly. That is a fault only if a later op magnifies it, and not
    # just by adding them up to nearly 0.
    pairs = ((wrong.witnesses[visit], x) for visit, x in right.witnesses.items())
    if not any(_differs(a, b, _HARMFUL) for a, b in pairs):
        return None
    return _first_harmed(wrong, right, tolerance)


class _Trial:
    def __init__(self, flow: Flow, error: OpError, results: list[Var]) -> None:
        self._flow, self._error, self._results = flow, error, results
        self._at_fault = set(error.visits)
        self._device = CPU if error.cause == "device" else None
        later = flow.after(error.visits) if error.cause == "collapse" else []
        self._witnesses = set(later[:_MOST_WITNESSES])
        around = (outer for visit in self._witnesses for outer in visit.ancestry())
        self._transforms = {outer for outer in around if outer.node.op == "vmap"}

    def wide(self, visit: Visit, call: Call, run: Run) -> Outputs:
        if is_fixed(visit.node):
            return _as_recorded(visit, call, run)
        return run_op(visit.node, with_wide_floats(call), self._device)

    def rounded(self, visit: Visit, call: Call, run: Run) -> Outputs:
        outputs, dtype = self.wide(visit, call, run), coarsest(visit.node)
        if visit != self._error.visits[0]:
            return outputs
        with devices.made_default(self._device or mx.default_device()):
            return [jittered(x, dtype) if masks.is_float(x) else x for x in outputs]

    def replay(self, at_the_op: AtTheOp, reference: _Replay | None) -> _Replay:
        budget.check()
        made = _Replay()
        size = max(self._error.difference.shape, default=1)

        def hook(visit: Visit, call: Call, run: Run) -> Outputs:
            if visit.node.bodies:
                outputs = run(call if visit.node.op in ops.INLINE else with_wide_floats(call))
                if visit in self._transforms and outputs and not in_vmap(visit):
                    made.witnesses[visit] = outputs[0]  # for the ops in it
                return outputs
            outputs = (at_the_op if visit in self._at_fault else self.wide)(visit, call, run)
            if visit in self._witnesses and 2 * outputs[0].size >= size and not in_vmap(visit):
                made.witnesses[visit] = outputs[0]
            if self._flow.names[visit] in ops.POSITIONS and not in_vmap(visit):
                made.results[visit], made.choices[visit] = trees.arrays(call)[0], outputs
                return reference.choices[visit] if reference else outputs
            return outputs

        arrays = replay(self._flow.graph, self._results, hook)
        made.results = dict(zip(self._results, arrays, strict=True)) | made.results
        return made


def _of_wraps(flow: Flow, wraps: Sequence[Visit], results: list[Var]) -> Difference | None:
    """Compare with int64 from some ops on. A later op may wrap the value back, or reduce it."""
    widened = {*wraps, *flow.after(wraps)}

    def hook(visit: Visit, call: Call, run: Run) -> Outputs:
        if visit not in widened:
            return run(call)
        if not is_fixed(visit.node):
            with suppressed(*REFUSALS):
                return run_op(visit.node, with_wide_integers(call), CPU)
        return _as_recorded(visit, call, run)

    runs = replay(flow.graph, results), replay(flow.graph, results, hook)
    wrong, right = (_Replay(dict(zip(results, arrays, strict=True))) for arrays in runs)
    return _first_harmed(wrong, right, compare.tolerance(mx.bfloat16), is_exact=True)


def _first_harmed(
    wrong: _Replay,
    right: _Replay,
    share: float,
    is_exact: bool = False,
    rounded: _Replay | None = None,
) -> Difference | None:
    for key, reference in right.results.items():
        budget.check()
        array = wrong.results[key]
        dtype = key.dtype if isinstance(key, Var) else array.dtype
        # A result that is too small for its own dtype is 0 by ordinary rounding.
        floor = ROUNDINGS * _SMALLEST_FLOAT16 if dtype == mx.float16 else 0.0
        allowed = 0.0 if is_exact and not masks.is_float(array) else share
        if not _differs(array, reference, allowed, floor):
            continue
        noise = gap_and_scale(rounded.results[key], reference)[0].item() if rounded else 0.0
        if _differs(array, reference, allowed, ROUNDINGS * noise):
            return difference(array.astype(dtype) if dtype in NARROW else array, reference, allowed)
    return None


def _differs(array: mx.array, reference: mx.array, share: float, floor: float = 0.0) -> bool:
    if not array.size:
        return False
    if array.dtype == mx.bool_ or not share:
        return bool((array != reference).mean().item() > share)
    gap, scale = gap_and_scale(array, reference).tolist()
    return bool(gap > max(share * scale, floor))

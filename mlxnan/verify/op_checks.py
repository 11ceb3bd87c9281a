"""Runs each op again on its own operands, in a wider dtype and on the CPU, and compares.

So no error builds up from op to op. Whether one that is found matters is left to `harm.py`.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx
import numpy as np

from mlxnan.checks import compare, masks
from mlxnan.checks.dtypes import NARROW, dtype_name
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.core import budget
from mlxnan.graph import devices, ops, trees
from mlxnan.graph.nodes import Call, Var
from mlxnan.graph.walk import Visit
from mlxnan.replay import limits
from mlxnan.replay.edits import PRODUCTS, source_key
from mlxnan.report.sections.verify import Cause
from mlxnan.verify import positions
from mlxnan.verify.finding import OpError, difference
from mlxnan.verify.flow import Flow
from mlxnan.verify.rounding import ROUNDINGS, coarsest, gap_and_scale, rounded_calls
from mlxnan.verify.runs import (
    CPU,
    INTEGERS,
    OpRun,
    gradients,
    is_fixed,
    run_op,
    with_wide_floats,
    with_wide_integers,
)

_BATCH_BYTES, _BATCH_CHECKS = 16 << 20, 256
# The CPU is far slower than a GPU, so it gets only so many of the like ops of a model's layers.
_LIKE_OPS_ON_THE_CPU = 2
_MOST_PRODUCTS_ON_THE_CPU = 1 << 32
_COUNTING = ("add", "subtract", "at.add", "at.subtract")

Compute = Callable[[Call], list[mx.array]]


@dataclass(frozen=True)
class _Check:
    """Arrays to evaluate, and what then tells from them whether an op is in error."""

    arrays: list[mx.array]
    judge: Callable[[], OpError | None]


class OpChecker:
    """Checks the ops of one graph. `counts` gets the number checked against each reference."""

    def __init__(self, flow: Flow, counts: Counter[str]) -> None:
        self._flow, self._counts = flow, counts
        self._room = limits.room_for_an_experiment()
        self._on_the_cpu: Counter[Hashable] = Counter()
        self._uses = positions.Uses(flow)
        self._modular, self._kept = _modular(flow), set(flow.results.values())
        self.runs_to_a_wrap = math.inf  # of the graph, if its counters go on as they do here

    def errors(self, runs: deque[OpRun]) -> list[OpError]:
        """Return the errors in the order of the ops, one for each line. It empties `runs`."""
        found: dict[Hashable, OpError] = {}
        for error in _judged(self._checks(runs)):
            first = found.setdefault((source_key(error.visits[0]), error.cause), error)
            if first is not error:
                merged = replace(first, visits=first.visits + error.visits)
                found[source_key(error.visits[0]), error.cause] = merged
        return list(found.values())

    def _checks(self, runs: deque[OpRun]) -> Iterator[_Check]:
        differentiated: list[OpRun] = []
        while runs:  # each is dropped in turn, so that MLX frees its arrays
            run = runs.popleft()
            if self._is_checked(run):
                yield from self._unless_refused(self._forward(run))
                differentiated += [run] if run.cotangents else []
            if not self._room.has_space():
                self._counts["too large"] += len(differentiated)
                differentiated.clear()
            # The backward pass comes before any op that needs all of it.
            is_last = not runs or runs[0].visit.top is not run.visit.top
            while differentiated and (is_last or not runs[0].visit.transformed):
                if self._is_checked(last := differentiated.pop()):
                    yield from self._unless_refused(self._backward(last))

    def _unless_refused(self, checks: Iterator[_Check]) -> list[_Check]:
        with suppressed(*REFUSALS):  # as a GPU does a scatter of int64
            return list(checks)
        self._counts["refused"] += 1
        return []

    def _is_checked(self, run: OpRun) -> bool:
        node, arrays = run.visit.node, trees.arrays(run.call) + run.outputs
        name = self._flow.names[run.visit]
        if name in ops.TRANSPOSES or name in ops.RESHAPES or is_fixed(node):
            return False
        if run.visit.site.allowed or any(x.dtype == mx.float64 or not x.size for x in arrays):
            return False
        if self._room.has_space(4 * sum(x.nbytes for x in arrays)):
            return True
        self._counts["too large"] += 1
        return False

    def _forward(self, run: OpRun) -> Iterator[_Check]:
        visit, name = run.visit, self._flow.names[run.visit]
        compute = partial(run_op, visit.node)
        is_arithmetic = name not in ops.MOVES or name in ops.CASTS
        if is_arithmetic and any(x.dtype in NARROW for x in run.outputs):
            self._counts["float32"] += 1
            exact = compute(with_wide_floats(run.call))
            yield from self._collapse(run, exact[0])
            yield from _inexact("inexact", run, run.outputs, exact, compute)
        if self._may_wrap(run):
            wide = compute(with_wide_integers(run.call))[0]
            self._counts["int64"] += 1
            yield _wrap(run, wide)
            yield from self._counter(run, wide)
        if self._goes_to_the_cpu(run, backward=False):
            on_the_cpu = partial(compute, device=CPU)
            reference = on_the_cpu(with_wide_floats(run.call))
            self._counts["cpu"] += 1
            yield from _inexact("device", run, run.outputs, reference, on_the_cpu)

    def _backward(self, run: OpRun) -> Iterator[_Check]:
        name = self._flow.names[run.visit]
        if name in ops.MOVES and name not in ops.GATHERS:  # whose gradient is a sum
            return
        operands = trees.arrays(run.call)
        if not (floats := [operands[i] for i in run.varying if masks.is_float(operands[i])]):
            return
        # Other gradients cancel inside, as a saturated softmax's does, which is ordinary rounding.
        is_linear = name in ops.LINEAR or name.startswith("conv")
        is_narrow = any(x.dtype in NARROW for x in floats)
        causes: list[Cause] = ["inexact"] if is_linear and is_narrow else []
        causes += ["device"] if self._goes_to_the_cpu(run, backward=True) else []
        given = gradients(run, run.call) if causes else []
        for cause in causes:
            compute = partial(gradients, run, device=CPU if cause == "device" else None)
            reference = compute(with_wide_floats(run.call))
            self._counts["cpu" if cause == "device" else "float32"] += 1
            yield from _inexact(cause, run, given, reference, compute, backward=True)

    def _collapse(self, run: OpRun, exact: mx.array) -> Iterator[_Check]:
        visit, output = run.visit, run.outputs[0]

        def error(is_exact: bool = False) -> OpError:
            return OpError("collapse", (visit,), difference(output, exact), is_exact=is_exact)

        if visit in self._uses.as_angles or visit in self._uses.as_integers:
            integers = [x for x in trees.arrays(run.call) if x.dtype in (*INTEGERS, mx.int64)]
            rounds = positions.rounds_whole_numbers([exact, *integers], output.dtype)
            is_exact = visit in self._uses.as_integers
            yield _Check([rounds], lambda: error(is_exact) if rounds.item() else None)
        if self._flow.names[visit] in ops.MAKE_POSITIONS and exact.shape == output.shape:
            lines = positions.lines(output, exact)
            yield _Check(lines, lambda: error() if any(map(positions.merges, lines)) else None)

    def _counter(self, run: OpRun, wide: mx.array) -> Iterator[_Check]:
        """Note how soon an integer would wrap that is kept, and is added to in each evaluation."""
        visit, dtype = run.visit, run.outputs[0].dtype
        if self._flow.names[visit] not in _COUNTING or visit not in self._kept:
            return
        operands = zip(self._flow.sources[visit], trees.arrays(run.call), strict=True)
        olds = [x for source, x in operands if isinstance(source, Var) and x.shape == wide.shape]

        def judge() -> None:
            new, limit = np.asarray(wide), np.iinfo(dtype_name(dtype))
            change = new - np.asarray(olds[0]).astype(np.int64)
            up, down = (limit.max - new.max(), change.max()), (new.min() - limit.min, -change.min())
            runs = [room / step for room, step in (up, down) if step > 0 and room >= 0]
            self.runs_to_a_wrap = min([self.runs_to_a_wrap, *runs])

        if olds:
            yield _Check([wide], judge)

    def _may_wrap(self, run: OpRun) -> bool:
        name, output = self._flow.names[run.visit], run.outputs[0]
        if name not in ops.MAY_WRAP or run.visit in self._modular:
            return False
        if name in ops.SUMS:  # a mean adds up in the operand's dtype
            return trees.arrays(run.call)[0].dtype in INTEGERS
        # Hashes and generators count on this, but nothing on a difference below 0.
        is_modular = output.dtype == mx.uint32 and name in ("add", "multiply", "astype")
        return output.dtype in INTEGERS and not is_modular

    def _goes_to_the_cpu(self, run: OpRun, backward: bool) -> bool:
        visit, name, operands = run.visit, self._flow.names[run.visit], trees.arrays(run.call)
        given = [leaf for leaf in trees.leaves(run.call) if devices.is_device(leaf)]
        if devices.device_name(given[0] if given else visit.node.device) == "cpu":
            return False
        if name in ops.POSITIONS or name in ops.IN_ANY_ORDER:
            return False
        if not masks.is_float(run.outputs[0]) and any(map(masks.is_float, operands)):
            return False  # a threshold, which rounding may cross
        products = run.outputs[0].size * operands[0].shape[-1] if visit in PRODUCTS else 0
        if products > _MOST_PRODUCTS_ON_THE_CPU:
            self._counts["too large"] += 1
            return False
        kind = source_key(visit), backward, *((x.shape, x.dtype) for x in operands)
        self._on_the_cpu[kind] += 1
        return self._on_the_cpu[kind] <= _LIKE_OPS_ON_THE_CPU


def _modular(flow: Flow) -> set[object]:
    """Return the integer ops on either side of one that works on bits, as in a hash."""

    def gives_integers(visit: Visit) -> bool:
        return bool(mx.issubdtype(visit.node.outputs[0].dtype, mx.integer))

    def is_arithmetic(visit: Visit) -> bool:
        return gives_integers(visit) and flow.names[visit] not in ops.GATHERS

    mixers = {v for v, name in flow.names.items() if name in ops.ON_BITS and gives_integers(v)}
    if not mixers:
        return set()
    return {*flow.before(mixers.__contains__, is_arithmetic), *flow.after(mixers, is_arithmetic)}


def _judged(checks: Iterator[_Check]) -> Iterator[OpError]:
    """Evaluate checks a few at a time, and yield their errors."""
    batch: list[_Check] = []
    size = 0
    for check in checks:
        batch.append(check)
        size += sum(x.nbytes for x in check.arrays)
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_CHECKS:
            yield from _errors_in(batch)
            batch, size = [], 0
    yield from _errors_in(batch)


def _errors_in(batch: list[_Check]) -> list[OpError]:
    budget.check()
    mx.eval([check.arrays for check in batch])
    return [error for check in batch if (error := check.judge())]


def _inexact(
    cause: Cause,
    run: OpRun,
    given: list[mx.array],
    references: list[mx.array],
    compute: Compute,
    backward: bool = False,
) -> Iterator[_Check]:
    dtype = coarsest(run.visit.node)

    def judge(i: int, measured: mx.array) -> OpError | None:
        gap, scale = measured.tolist()
        share = compare.tolerance(dtype) if masks.is_float(given[i]) else 0
        if gap <= share * scale or (share and gap <= ROUNDINGS * rounding(i)):
            return None
        return OpError(cause, (run.visit,), difference(given[i], references[i], share), backward)

    def rounding(i: int) -> float:
        """Return the most that rounding the operands moves an output. It is much if they cancel."""
        # What the CPU does in the op's own dtypes is no fault of the GPU's.
        calls = [*rounded_calls(run.call, dtype), *([run.call] if cause == "device" else [])]
        again = (compute(call)[i] for call in calls)
        return max(float(gap_and_scale(x, references[i])[0].item()) for x in again)

    for i, reference in enumerate(references):
        # A GPU would take the difference of two tiny numbers for 0.
        with devices.made_default(CPU if cause == "device" else mx.default_device()):
            measured = gap_and_scale(given[i], reference)
        operands = trees.arrays(run.call)  # they only count towards the size of a batch
        yield _Check([measured, reference, *operands], partial(judge, i, measured))


def _wrap(run: OpRun, wide: mx.array) -> _Check:
    output = run.outputs[0]

    def judge() -> OpError | None:
        if masks.is_float(output):
            differs = not compare.close(output, wide)
        else:
            differs = not np.array_equal(output, wide)
        if not differs or any(masks.bad(x).any() for x in trees.arrays(run.call)):
            return None
        return OpError("wrap", (run.visit,), difference(output, wide), is_exact=True)

    return _Check([output, wide], judge)

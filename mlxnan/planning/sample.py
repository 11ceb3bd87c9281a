"""One evaluation with its float32 results, on which plans are tried by replay."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import compare, masks
from mlxnan.checks.dtypes import NARROW, dtype_named
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.core.precision_plan import MaskChange, Plan
from mlxnan.graph import devices, ops, trees
from mlxnan.graph.nodes import Call, Graph, Var
from mlxnan.graph.walk import Visit, walk
from mlxnan.planning import mask_sites, targets
from mlxnan.planning.casts import Dtypes
from mlxnan.planning.flow import OPTIMIZER, Flattened, Key, Value
from mlxnan.planning.targets import Operand, Target
from mlxnan.replay import edits, limits
from mlxnan.replay.interpreter import Hook, Run, replay, unchanged

Arrays = dict[Target, mx.array]

_PIECE = 64  # peaks that are evaluated together, so that the arrays behind them are freed early
_NO_ACTIVATION = 1e7  # a negative value beyond this is taken for a mask, whatever made it


@dataclass(frozen=True)
class Comparison:
    """How one run of a sample compares with float32."""

    is_finite: bool = True
    error: float = 0.0  # the largest difference in a result, as a share of its largest value
    only_gradients: bool = False  # are not finite, as a loss scaler expects now and then

    @property
    def badness(self) -> float:
        return self.error if self.is_finite else math.inf


class Sample:
    """A graph on healthy inputs. `kept` are all its evaluated arrays, and `results` those read."""

    def __init__(self, graph: Graph, kept: list[Var], results: list[Var]) -> None:
        self.graph, self.flat = graph, Flattened(graph, results)
        for var, given in graph.inputs.items():
            self.flat.values[var].arrives_wide = (
                var.dtype in NARROW and given.array.dtype != var.dtype
            )
        self.targets = targets.find(self.flat, results)
        self._kept = [var for var in kept if self.flat.values[var].is_float]
        self._kept += [target for target in self.targets.inner if isinstance(target, Var)]
        # Of inputs, and after `measure` of weights: a capture has no shapes for the lazy ones.
        self.sizes = {self.flat.values[var]: x.array.size for var, x in graph.inputs.items()}
        self.masks = mask_sites.Masks()
        self.reference: Arrays = {}
        self.peaks: dict[Key, float] = {}
        self.is_nan_in_float32 = False

    def measure(self, applied: Collection[MaskChange]) -> None:
        """Replay in float32, for the reference and for the largest value of each op.

        The reference has the program's own masks in place of those that were `applied`, except
        for an Inf, with which it would be NaN.
        """
        own = {(*mask[:3], mask.new): mask.old for mask in applied if math.isfinite(mask.old)}
        self.masks = mask_sites.find(self.graph, self.flat)
        peaks: list[tuple[Key, mx.array]] = []

        def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
            outputs = _in(mx.float32, visit, _with_numbers(own, visit, call), run)
            op = self.flat.ops.get(visit)
            if op and visit.node.weights:
                for value, array in zip(op.inputs, trees.arrays(call), strict=True):
                    self.sizes.setdefault(value, array.size)
            if op and not op.only_moves and not mask_sites.is_vectorised(visit):
                for value, array in zip(op.outputs, outputs, strict=True):
                    # A weight is the same on a later input, so it needs no margin.
                    is_weight = value in self.flat.stored
                    is_weight |= value.is_derivative and op.name in ops.CASTS
                    if array.dtype == mx.float32 and array.size and not is_weight:
                        peaks.append((op.key, _peak(array, self.masks.carried.get(value))))
            return outputs

        reference, room = self._replay(hook), limits.room_for_an_experiment()
        for start in range(0, len(peaks), _PIECE):
            room.require(0)
            mx.eval([peak for _, peak in peaks[start : start + _PIECE]])
        for key, peak in peaks:
            self.peaks[key] = max(peak.item(), self.peaks.get(key, 0))
        devices.evaluate(list(reference.values()))
        self.reference = reference
        if any(masks.nan(array).any() for array in _nonfinite(reference).values()):
            given = [held.array for held in self.graph.inputs.values()]
            is_meant = any(node.site.allowed for node in walk(self.graph.nodes))
            self.is_nan_in_float32 = not is_meant and not any(masks.nan(x).any() for x in given)

    def compare(self, arrays: Arrays) -> Comparison:
        """Compare the targets of a run with float32."""
        bad = [target for target, x in _nonfinite(arrays).items() if self.is_bad(target, x)]
        if not all(map(self.is_derivative, bad)):
            return Comparison(is_finite=False)
        compared = self.targets.compared & arrays.keys()
        errors = [self.error(target, arrays[target]) for target in compared]
        only_gradients = bool(bad) and all(self._value(x).module != OPTIMIZER for x in bad)
        return Comparison(not bad, max(errors, default=0.0), only_gradients)

    def is_derivative(self, target: Target) -> bool:
        """Return whether a target is a gradient, or was computed from one."""
        return self._value(target).is_derivative

    def is_bad(self, target: Target, array: mx.array) -> bool:
        """Return whether an array has a NaN or an Inf that is not in float32, and is no mask."""
        if self.is_nan_in_float32 and masks.nan(array).any():
            return True
        bad = masks.bad(array) & ~masks.bad(self.reference[target])
        return bool((bad & (array != -mx.inf) if self._mask_size(target) else bad).any())

    def error(self, target: Target, array: mx.array) -> float:
        """Return an array's distance from float32, without the elements that a mask has set."""
        reference = self.reference[target]
        if not reference.size or reference.dtype == mx.float64:
            return 0.0
        if size := self._mask_size(target):
            reference = mx.where(mx.abs(reference) < size / 2, reference, mx.nan)
        return compare.distance({0: array}, {0: reference}) or 0.0

    def _mask_size(self, target: Target) -> float | None:
        return self.masks.carried.get(self._value(target))

    def _value(self, target: Target) -> Value:
        return targets.value_of(self.flat, target)

    def as_recorded(self, wanted: list[Target] | None = None) -> Arrays:
        """Return targets from a replay with no change, lazily."""
        arrays = self._replay(unchanged)
        return arrays if wanted is None else {target: arrays[target] for target in wanted}

    def in_bfloat16(self) -> Comparison | None:
        """Replay with bfloat16 for float16."""
        return self._try(lambda *step: _in(mx.bfloat16, *step))

    def under(self, plan: Plan) -> Comparison:
        """Replay as the program would run with a plan."""
        dtypes, half = Dtypes.under(plan, self.flat.flow), dtype_named(plan.dtype)
        new = {mask[:-1]: mask.new for mask in plan.masks}

        def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
            template, arrays = trees.split(call)
            if (op := self.flat.ops.get(visit)) is None:
                if visit.node.op in ops.DIFFERENTIATE:  # a float32 weight has such a gradient
                    for i, value in enumerate(self.flat.operands[visit]):
                        if value.is_weight and value.is_half and dtypes.is_wide(value):
                            arrays[i] = arrays[i].astype(mx.float32)
                return run(trees.fill(template, arrays))
            for i, value in enumerate(op.inputs):
                if value.is_half and dtypes.on_the_way(value, op)[1]:
                    arrays[i] = arrays[i].astype(half)

            call = _with_numbers(new, visit, trees.fill(template, arrays))
            return _in(mx.float32, visit, call, run) if op in dtypes.wide_ops else run(call)

        return self._try(hook) or Comparison(is_finite=False)

    def _try(self, hook: Hook) -> Comparison | None:
        with suppressed(*REFUSALS):
            arrays = self._replay(hook)
            devices.evaluate(list(arrays.values()))
            return self.compare(arrays)
        return None

    def _replay(self, hook: Hook) -> Arrays:
        operands: Arrays = {}
        wanted = {target.visit for target in self.targets.inner if isinstance(target, Operand)}
        inner = set(self.targets.inner)

        def watching(visit: Visit, call: Call, run: Run) -> list[mx.array]:
            def watched(call: Call) -> list[mx.array]:
                for position, array in enumerate(trees.arrays(call)):
                    if (operand := Operand(visit, position)) in inner:
                        operands[operand] = array
                return run(call)

            return hook(visit, call, watched if visit in wanted else run)

        kept = replay(self.graph, self._kept, watching)
        return operands | dict(zip(self._kept, kept, strict=True))


_CASTS = {dtype: edits.cast(NARROW, dtype) for dtype in (mx.float32, mx.bfloat16)}


def _in(dtype: mx.Dtype, visit: Visit, call: Call, run: Run) -> list[mx.array]:
    """Run a node with `dtype` for half precision."""
    node, name = visit.node, ops.display_name(visit.node)
    if node.bodies and node.op not in ops.DIFFERENTIATE:
        return run(call)
    # A lookup needs no copy of its table, and a draw in another dtype would give other numbers.
    if name in ops.GATHERS or (name.startswith("random.") and name != ops.SAMPLER):
        return [x.astype(dtype) if x.dtype in NARROW else x for x in run(call)]
    return _CASTS[dtype].run(visit, call, run)


def _with_numbers(new: dict[tuple[str, str, str, float], float], visit: Visit, call: Call) -> Call:
    """Return a call with other numbers. `new` is by the file, function, op and number."""

    def replaced(leaf: object) -> object:
        change = isinstance(leaf, int | float) and mask_sites.change_at(visit, leaf)
        return new.get(change[:-1], leaf) if change else leaf

    return trees.map_leaves(replaced, call) if new else call


def _peak(array: mx.array, mask_size: float | None) -> mx.array:
    size = mx.abs(array := mx.stop_gradient(array))
    counts = (size < (mask_size or mx.inf) / 2) & (array > -_NO_ACTIVATION)
    return mx.where(counts, size, 0).max()


def _nonfinite(arrays: Arrays) -> Arrays:
    flags = checks.nonfinite(list(arrays.values()))
    return {target: x for (target, x), flag in zip(arrays.items(), flags, strict=True) if flag}

"""Overflows that end as finite values: where that can happen, and whether those are wrong.

`1 / (1 + exp(x))` is right to give 0, and `x * rsqrt(mean(x * x))` is not. Two replays in a wider
dtype tell them apart. One has the program's Inf put in, so that rounding plays no part.
"""

import math
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlxnan.checks import compare, masks
from mlxnan.checks.dtypes import NARROW
from mlxnan.checks.masks import Mask
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.graph import devices, ops, trees
from mlxnan.graph.nodes import Call, Graph, Node, Var
from mlxnan.graph.walk import Visit, follow, walk
from mlxnan.replay import edits, limits
from mlxnan.replay.interpreter import CannotReplay, Run
from mlxnan.replay.rewrite import per_visit
from mlxnan.replay.tapped_run import links
from mlxnan.replay.taps import LazyTaps, TapEdit

# By `Node.op`, so that most graphs need no second look.
_DIVIDING = frozenset(
    {"divide", "rsqrt", "reciprocal", "power", "pow", "array.rsqrt", "array.reciprocal"}
    | {f"array.__{form}{op}__" for form in ("", "r", "i") for op in ("truediv", "pow")}
)
_SATURATING = ("exp", "sigmoid", "tanh", "erf", "clip", "minimum", "maximum")
_BOUNDED = ops.MOVES - ops.CASTS | {*_SATURATING[1:], "sqrt", "abs", "negative", "softmax", "where"}
_HAVE_FLOAT64 = ops.ELEMENTWISE | ops.MOVES | ops.HAVE_FLOAT64 | ops.POSITIONS | ops.COMPARISONS
_SHRINKS = 1e-3  # a factor that can bring an overflowed value back to where an op is not saturated
_MAY_OVERFLOW, _THEN_SHRUNK = 1, 2
_LEAST_ERROR = 1e-3  # a saturated gate is off by less, as float16 is anyway
_CAST_BACK = edits.Edit(edits.EVERYTHING, "cast back")
_LARGE = 6e4
_MOST_COMPARED = 400  # taps after the op


def exposed(graph: Graph, wanted: list[Var]) -> dict[Visit, list[Var]]:
    """Return the ops that would turn an overflow into a finite value, with those operands."""
    if _DIVIDING.isdisjoint(node.op for node in walk(graph.nodes)) and not any(
        node.op in ("exp", "tanh") for node in graph.nodes
    ):
        return {}
    found = {Visit(n): [var] for n in graph.nodes if (var := _divisor(n)) and _is_shared(n, var)}
    if any(var.dtype == mx.float16 for node in walk(graph.nodes) for var in node.outputs):
        found |= _after_float16(graph, wanted)
    return {visit: picked for visit, picked in found.items() if not visit.site.allowed}


def _divisor(node: Node) -> Var | None:
    """Return the operand that an op divides by."""
    args: Any = trees.fill(node.template, node.inputs)[0] if node.op in _DIVIDING else ()
    args = args[::-1] if args and ops.is_reflected(node) else args
    if len(args) == 2 and ops.display_name(node) == "power":
        args = args[:1] if isinstance(args[1], int | float) and args[1] < 0 else ()
    is_float = args and isinstance(args[-1], Var) and mx.issubdtype(args[-1].dtype, mx.floating)
    return args[-1] if is_float else None


def _is_shared(node: Node, divisor: Var) -> bool:
    """Return whether it is a norm or a total, which is small, and so costs nothing to look at."""
    return len(node.inputs) == 1 or not divisor.shape or divisor.shape != node.outputs[0].shape


def _after_float16(graph: Graph, wanted: list[Var]) -> dict[Visit, list[Var]]:
    """Follow what float16 arithmetic gives, up to the results, whose own scan would show an Inf."""
    scanned, found = set(wanted), {}
    for node in graph.nodes:
        if node.op == "compile" and node.bodies:
            pairs = zip(node.bodies[0].outputs, node.outputs, strict=False)
            scanned.update([inner for inner, outer in pairs if outer in scanned])

    def transfer(visit: Visit, given: list[int | None]) -> int | None:
        node, name = visit.node, ops.display_name(visit.node)
        state = {var: fact for var, fact in zip(node.inputs, given, strict=True) if fact}
        if (divisor := _divisor(node)) in state:
            found[visit] = [divisor]
        elif name in _SATURATING and _THEN_SHRUNK in state.values():
            found[visit] = [var for var, fact in state.items() if fact == _THEN_SHRUNK]
        if not scanned.isdisjoint(node.outputs) or _has_a_ceiling(node, name):
            return None
        numbers = [abs(x) for x in trees.leaves(node.template) if isinstance(x, int | float)]
        if state and _shrinks(name, numbers, divisor):
            return _THEN_SHRUNK
        if name in _BOUNDED or (numbers and name in ("add", "subtract")):
            return max(state.values(), default=None)
        if state and numbers and name == "multiply":
            return max(state.values())
        return _MAY_OVERFLOW if state or node.outputs[0].dtype == mx.float16 else None

    follow(graph, {}, transfer)
    return found


def _has_a_ceiling(node: Node, name: str) -> bool:
    """Return whether an op makes +inf finite. The floor under a norm, as of `maximum`, does not."""
    if name != "clip":
        return name in ("sigmoid", "tanh", "erf", "minimum")
    args, kwargs = node.template
    return kwargs.get("a_max", args[2] if len(args) > 2 else None) is not None


def _shrinks(name: str, numbers: list[float], divisor: Var | None) -> bool:
    if name == "divide":
        return divisor is not None or max(numbers, default=0) >= 1 / _SHRINKS
    return name == "multiply" and min(numbers, default=1) <= _SHRINKS


def spoils(
    graph: Graph, wanted: list[Var], visit: Visit, var: Var, real: mx.array, mask: Mask
) -> bool:
    """Return whether the masked Infs of an op's operand make a wanted value wrong."""
    has_half = any(var.dtype == mx.float16 for node in walk(graph.nodes) for var in node.outputs)
    for dtype in (mx.float32, mx.float64) if has_half else (mx.float64,):
        on = graph
        if dtype == mx.float64:  # which only the CPU has
            on = per_visit(graph, lambda visit: replace(visit.node, device=mx.Device(mx.cpu)))
        device = mx.Device(mx.cpu) if dtype == mx.float64 else mx.default_device()
        with suppressed(CannotReplay, limits.TooLarge, *REFUSALS), devices.made_default(device):
            wide = partial(_WideTaps, on, wanted, dtype)
            if (verdict := _compare(wide, visit, var, real, mask)) is not None:
                return verdict
    return False


class _WideTaps(LazyTaps):
    """A tapped replay in a wider dtype, with the same random draws."""

    def __init__(
        self, graph: Graph, wanted: list[Var], dtype: mx.Dtype, edit: TapEdit | None = None
    ) -> None:
        self._dtype = dtype
        self._widen = edits.cast([*NARROW, mx.float32], dtype)
        super().__init__(graph, wanted, edit)

    def hook(self, visit: Visit, call: Call, run: Run) -> list[mx.array]:
        name = ops.display_name(visit.node)
        is_draw = name.startswith("random.") and name != ops.SAMPLER
        keeps = is_draw or (self._dtype == mx.float64 and name not in _HAVE_FLOAT64)
        edit = _CAST_BACK if keeps else self._widen
        return super().hook(
            visit, call, run if visit.node.bodies else partial(edit.run, visit, run=run)
        )


def _compare(
    wide: "partial[_WideTaps]", visit: Visit, var: Var, real: mx.array, mask: Mask
) -> bool | None:
    """Return None if the operand is Inf in the wider dtype too."""
    with closing(wide()) as true:
        parents, arrays = links(true), true.arrays
    taps = true.taps
    operands = [
        i
        for i in parents
        if (tap := taps[i]).var is var and tap.side == "operand" and not tap.derivative
        if tap.visit and tap.visit.site == visit.site and arrays[i].shape == real.shape
    ]
    if not operands:
        return False
    # One line may call a compiled function several times.
    pinned = min(operands, key=lambda i: not (mask & (mx.abs(arrays[i]) > _LARGE)).any())
    if not (mask := mask & ~masks.bad(arrays[pinned])).any():
        return None

    def pin(i: int, array: mx.array) -> mx.array:
        return mx.where(mask, real.astype(array.dtype), array) if i == pinned else array

    after, floats = {pinned}, {pinned}
    for i in sorted(parents):
        if not after.isdisjoint(parents[i]):
            after.add(i)
            if not floats.isdisjoint(parents[i]) and masks.is_float(arrays[i]):
                floats.add(i)
    nearest = sorted(i for i in floats if taps[i].is_computed)[:_MOST_COMPARED]
    nearest += [i for i in after - floats if pinned in parents[i]]
    results = after.intersection(true.results)
    with closing(wide(pin)) as given:
        errors = {i: _error(given.arrays[i], arrays[i]) for i in sorted({*nearest, *results})}
    arrays.clear()
    found = {
        i: error.tolist()
        for piece in limits.eval_in_batches(errors, limits.room_for_an_experiment())
        for i, error in piece.items()
    }
    # The log of the op's 0 is no fault if the true value underflows too, as a sigmoid's does.
    lost = max((found[i][0] for i in nearest if pinned in parents[i]), default=0)
    if lost > devices.smallest_normal(real.dtype) and any(found[i][2] for i in results):
        return True
    share = compare.tolerance(real.dtype)
    is_wrong = any(found[i][0] > max(_LEAST_ERROR, share * found[i][1]) for i in found)
    return is_wrong and any(found[i][0] > 1e-6 * found[i][1] for i in results)


def _error(array: mx.array, true: mx.array) -> mx.array:
    """Return the largest finite error, the largest true magnitude, and 1 if an Inf is untrue."""
    if not masks.is_float(true) or not true.size:
        return mx.where((array != true).any(), mx.array([math.inf, 0, 0]), 0)
    finite = ~masks.bad(array) & ~masks.bad(true)
    largest = [mx.where(finite, mx.abs(x), 0).max() for x in (array - true, true)]
    return mx.stack([*largest, (masks.inf(array) & ~masks.bad(true)).any()])

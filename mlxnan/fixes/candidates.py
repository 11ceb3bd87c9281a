"""The changes worth trying for a finding. Each is a hook, and stands for an edit of the source."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.dtypes import NARROW, dtype_name
from mlxnan.fixes import precision
from mlxnan.graph import ops, trees
from mlxnan.graph.nodes import Call, Var
from mlxnan.graph.ops import Domain
from mlxnan.graph.walk import Visit
from mlxnan.origin import causes
from mlxnan.origin.births import Birth, BirthAnalysis
from mlxnan.origin.search import BadElement, CausalPath
from mlxnan.replay.edits import Change, same_source
from mlxnan.replay.interpreter import Hook, Run
from mlxnan.replay.one_op import OpAtIndex, element


def candidates(analysis: BirthAnalysis, causal_path: CausalPath) -> Iterator[Change]:
    """From the smallest edit to the largest."""
    origin, tapped = causal_path.origin, analysis.tapped
    tap = tapped.taps[origin.birth.tap]
    dtypes = [tapped.values[c.birth.tap].dtype for c in (origin, causal_path.nan) if c]
    if causal_path.written is not None:
        yield _finite_mask(analysis, causal_path.written, dtypes[0])
    if tap.visit is None:
        yield _clean_input(analysis, tap.var, dtypes[-1])
    else:
        yield from _guards(analysis, origin)
    if causal_path.nan is not None and causal_path.nan is not origin:
        yield from (replace(change, fallback=True) for change in _guards(analysis, causal_path.nan))
    if tap.visit is not None and causal_path.written is None and any(d in NARROW for d in dtypes):
        yield from precision.wider(tapped, causal_path.path)
    if tap.visit is not None and any(
        tapped.values[i].dtype in NARROW for i in _behind(analysis, origin)
    ):
        yield precision.all_in(NARROW, mx.float32)
        if mx.float16 in dtypes:
            yield precision.all_in([mx.float16], mx.bfloat16)


def _behind(analysis: BirthAnalysis, bad_element: BadElement) -> set[int]:
    return analysis.tapped.ancestors([bad_element.birth.tap], analysis.tapped.values)


def _at(visit: Visit, edit: Callable[[Call, Run], list[mx.array]]) -> Hook:
    same = same_source(visit)
    return lambda other, call, run: edit(call, run) if same(other) else run(call)


def _on_outputs(visit: Visit, change: Callable[[mx.array], mx.array]) -> Hook:
    return _at(visit, lambda call, run: [change(x) if masks.is_float(x) else x for x in run(call)])


def _mask_value(dtype: mx.Dtype) -> float:
    """Large enough to mask, and small enough that adding a score to it cannot overflow."""
    return 1e4 if dtype == mx.float16 else 1e9


def _finite_mask(analysis: BirthAnalysis, written: Birth, dtype: mx.Dtype) -> Change:
    tap, array = analysis.tapped.taps[written.tap], analysis.tapped.values[written.tap]
    value = min(_mask_value(dtype), _mask_value(array.dtype))

    def finite(x: mx.array) -> mx.array:
        return mx.where(mx.isinf(x), mx.sign(mx.stop_gradient(x)) * value, x)

    sign = "-" if (array == -mx.inf).any() else ""
    title = f"{sign}{value:g} in place of {sign}inf"
    if tap.visit is None:
        return Change(title, inputs={tap.var: finite(array)})
    return Change(title, _on_outputs(tap.visit, finite))


def _clean_input(analysis: BirthAnalysis, var: Var, dtype: mx.Dtype) -> Change:
    held, large = analysis.tapped.graph.inputs[var], _mask_value(dtype)
    unnamed = "the earlier value" if held.source == "earlier" else "the data"
    array, name = held.array, analysis.names.of([var])[0] or unnamed
    if masks.nan(array).any():
        title, clean = f"0 for the NaN in {name}", mx.where(masks.bad(array), 0, array)
    else:
        large = min(large, _mask_value(array.dtype))
        title = f"{large:g}, with its sign, for the Inf in {name}"
        clean = mx.where(masks.bad(array), mx.sign(array) * large, array)
    return Change(title, inputs={var: clean})


def _guards(analysis: BirthAnalysis, bad_element: BadElement) -> Iterator[Change]:
    tap = analysis.tapped.taps[bad_element.birth.tap]
    found = element(analysis.tapped, bad_element.birth.tap, bad_element.index)
    if found is None or tap.visit is None or found.array.dtype == mx.complex64:
        return
    visit, name, dtype = tap.visit, found.name, found.array.dtype
    if (constant := causes.overflowing_constant(found)) is not None:
        smaller = math.copysign(_mask_value(dtype), constant)
        yield Change(f"{smaller:g} in place of {constant:g}", _swap(visit, constant, smaller))
    elif name in ops.DOMAINS and not _within_domain(found):
        yield from _domain_guards(visit, ops.DOMAINS[name], dtype)
    elif name in ("exp", "expm1"):
        top = math.floor(math.log(mx.finfo(dtype).max))
        yield Change(
            f"{name}(minimum(x, {top}))", _on_operand(visit, 0, lambda x: mx.minimum(x, top))
        )
    elif tap.derivative and found.numbers() is None and any(map(_is_all_zero, found.call[0][:1])):
        eps = _epsilon(dtype)
        yield Change(f"{name}(x + {eps:g})", _on_operand(visit, 0, lambda x: x + eps))
    elif math.isinf(found.value) and not tap.derivative and not bad_element.birth.from_written:
        limit = mx.finfo(dtype).max
        title = f"{name} clipped to the range of {dtype_name(dtype)}"
        yield Change(title, _on_outputs(visit, lambda x: mx.clip(x, -limit, limit)))


def _within_domain(found: OpAtIndex) -> bool:
    """True for an overflow of, say, a division by something small."""
    return found.numbers() is not None and causes.outside_domain(found) is None


def _is_all_zero(operand: Any) -> bool:
    return isinstance(operand, mx.array) and not operand.any()


def _swap(visit: Visit, old: float, new: float) -> Hook:
    def swap(leaf: Any) -> Any:
        return new if isinstance(leaf, (int, float)) and leaf == old else leaf

    return _at(visit, lambda call, run: run(trees.map_leaves(swap, call)))


def _epsilon(dtype: mx.Dtype) -> float:
    return 1e-3 if dtype == mx.float16 else 1e-6


def _position(visit: Visit, operand: int) -> int:
    return 1 - operand if ops.is_reflected(visit.node) else operand


def _with_operand(call: Call, position: int, value: Any) -> Call:
    return (*call[0][:position], value, *call[0][position + 1 :]), call[1]


def _on_operand(visit: Visit, operand: int, change: Callable[[Any], mx.array]) -> Hook:
    at = _position(visit, operand)
    return _at(visit, lambda call, run: run(_with_operand(call, at, change(call[0][at]))))


def _domain_guards(visit: Visit, domain: Domain, dtype: mx.Dtype) -> Iterator[Change]:
    """An epsilon, a clamp and the double `where`, as far as each suits the domain."""
    name, eps, low, high = ops.display_name(visit.node), _epsilon(dtype), domain.low, domain.high

    def spell(x: str) -> str:
        grouped = f"({x})" if x.startswith("x ") else x
        operators = {"divide": f"a / {grouped}", "power": f"{grouped} ** p"}
        return operators.get(name, f"{name}({'a, ' * domain.operand}{x})")

    if domain.only_not_zero or low == 0:
        yield Change(spell(f"x + {eps:g}"), _on_operand(visit, domain.operand, lambda x: x + eps))
    if not domain.only_not_zero:
        gap = eps if low == 0 else max(eps, 2 * mx.finfo(dtype).eps)
        bounds = low + gap, high - gap if math.isfinite(high) else None
        text = f"maximum(x, {bounds[0]:.7g})"
        if bounds[1] is not None:
            text = f"clip(x, {bounds[0]:.7g}, {bounds[1]:.7g})"
        yield Change(
            spell(text), _on_operand(visit, domain.operand, lambda x: mx.clip(mx.array(x), *bounds))
        )
    safe, at = (
        (low + high) / 2 if math.isfinite(high) else max(low, 0) + 1,
        _position(visit, domain.operand),
    )

    def double_where(call: Call, run: Run) -> list[mx.array]:
        x = mx.array(call[0][at])
        ok = mx.stop_gradient(x != 0 if domain.only_not_zero else (x > low) & (x < high))
        return [mx.where(ok, y, 0) for y in run(_with_operand(call, at, mx.where(ok, x, safe)))]

    inside = "x != 0" if domain.only_not_zero else f"x > {low:g}"
    inside = f"|x| < {high:g}" if math.isfinite(high) else inside
    yield Change(f"double where: {spell('x')} if {inside}, else 0", _at(visit, double_where))

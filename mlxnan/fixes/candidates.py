"""The fixes worth trying for an origin.

To add one, yield a `Candidate` from `candidates`, or from `_guards` if it is for one op.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.dtypes import NARROW, dtype_name
from mlxnan.fixes import code, promotion
from mlxnan.fixes.code import Code
from mlxnan.graph import ops
from mlxnan.graph.modules import ModulePath
from mlxnan.graph.nodes import Graph, Var
from mlxnan.graph.ops import Domain
from mlxnan.graph.walk import Visit, walk
from mlxnan.origin import causes
from mlxnan.origin.births import Birth, BirthAnalysis
from mlxnan.origin.search import BadElement, CausalPath
from mlxnan.replay import edits
from mlxnan.replay.edits import EVERYTHING, PRODUCTS, Edit, Reduction, Scope
from mlxnan.replay.interpreter import Hook
from mlxnan.replay.one_op import element
from mlxnan.replay.tapped_run import TappedRun, op_name, operands
from mlxnan.report.words import in_any_layer

ALL_FLOAT32 = (edits.cast(NARROW, mx.float32),)
# What a fix does: it computes the same function in another way, keeps an operand inside a domain,
# cuts off an overflow, puts numbers in place of a mask's Inf, or in place of bad data.
Kind = Literal["same", "guard", "clip", "mask", "data"]
# The finite number that a guard gives where its op tends to Inf: one that is as good as any, or
# one that belongs to a healthy operand, as 0 for log(0) does.
StandIn = Literal["plausible", "wrong"]
_SUMS_TRIED = 4
_UPDATE = "apply_single"  # the method of an optimizer that updates one weight


@dataclass(frozen=True)
class Candidate:
    """A fix to try: its title in the report, and its edits."""

    title: str
    edits: tuple[Edit, ...]
    casts_back: bool = False  # the results keep their dtypes
    fallback: bool = False  # worth a try only while nothing smaller has worked
    kind: Kind = "same"
    code: Code | None = None
    guarded: Visit | None = None  # the op whose operand the first edit changes
    stands_in: StandIn | None = None
    keeps_weights: bool = False  # in their dtypes from step to step, whatever else is widened
    # For what no edit of one op can say.
    make_hook: Callable[[], Hook] | None = None
    inputs: dict[Var, mx.array] = field(default_factory=dict)


def candidates(analysis: BirthAnalysis, causal_path: CausalPath) -> Iterator[Candidate]:
    """Yield the fixes to try, from the smallest edit to the largest."""
    origin, tapped = causal_path.origin, analysis.tapped
    tap = tapped.taps[origin.birth.tap]
    dtypes = [tapped.layouts[c.birth.tap].dtype for c in (origin, causal_path.nan) if c]
    if causal_path.written is not None:
        yield _finite_mask(analysis, causal_path.written, dtypes[0])
    if tap.visit is None:
        yield _clean_input(analysis, tap.var, dtypes[-1])
    else:
        yield from _guards(analysis, origin)
    if causal_path.nan is not None and causal_path.nan is not origin:
        yield from (replace(guard, fallback=True) for guard in _guards(analysis, causal_path.nan))
    if tap.visit is not None and causal_path.written is None and any(d in NARROW for d in dtypes):
        yield from _optimizer_state(tap.visit)
        yield from _wider(tapped, causal_path.taps)
    behind = tapped.ancestors([origin.birth.tap], tapped.values)
    if tap.visit is not None and any(tapped.layouts[i].dtype in NARROW for i in behind):
        yield Candidate("everything in float32", ALL_FLOAT32, code=_set_dtype(analysis, "float32"))
        if mx.float16 in dtypes:
            edit, typed = edits.cast([mx.float16], mx.bfloat16), _set_dtype(analysis, "bfloat16")
            yield Candidate("everything in bfloat16", (edit,), code=typed)


def _set_dtype(analysis: BirthAnalysis, dtype: str) -> Code:
    inputs = f"x = x.astype(mx.{dtype})"
    has_model = bool(analysis.names.weights)
    return Code(
        f"model.set_dtype(mx.{dtype}); {inputs}" if has_model else f"{inputs}  # each input"
    )


def _candidate(
    title: str, kind: Kind, typed: Code, scope: Scope, action: str, *arguments: float | None
) -> Candidate:
    return Candidate(title, (Edit(scope, action, arguments),), kind=kind, code=typed)


def _input(graph: Graph, var: Var) -> Scope:
    return Scope("input", (str(list(graph.inputs).index(var)),))


def _mask_value(dtype: mx.Dtype) -> float:
    """Return a number large enough to mask, to which a score can be added without overflow."""
    return 1e4 if dtype == mx.float16 else 1e9


def _finite_mask(analysis: BirthAnalysis, written: Birth, dtype: mx.Dtype) -> Candidate:
    tap, array = analysis.tapped.taps[written.tap], analysis.tapped.values.marks(written.tap)
    value = min(_mask_value(dtype), _mask_value(array.dtype))
    sign = "-" if (array == -mx.inf).any() else ""
    scope = Scope.line_of(tap.visit) if tap.visit else _input(analysis.tapped.graph, tap.var)
    typed = Code(f"mask = mx.clip(mask, {-value:g}, {value:g})")
    if tap.visit is not None:
        typed = code.number_changed(tap.visit, float(f"{sign}inf"), float(f"{sign}{value}"))
    title = f"{sign}{value:g} in place of {sign}inf"
    return _candidate(title, "mask", typed, scope, "replace inf", value)


def _clean_input(analysis: BirthAnalysis, var: Var, dtype: mx.Dtype) -> Candidate:
    held, large = analysis.tapped.graph.inputs[var], _mask_value(dtype)
    unnamed = "the earlier value" if held.source == "earlier" else "the data"
    array, name = held.array, analysis.names.of([var])[0] or unnamed
    scope, large = _input(analysis.tapped.graph, var), min(large, _mask_value(array.dtype))
    if masks.nan(array).any():
        typed = Code("x = mx.where(mx.isfinite(x), x, 0)")
        return _candidate(f"0 for the NaN in {name}", "data", typed, scope, "zero nonfinite")
    title = f"{large:g}, with its sign, for the Inf in {name}"
    typed = Code(f"x = mx.nan_to_num(x, posinf={large:g}, neginf={-large:g})")
    return _candidate(title, "data", typed, scope, "replace inf", large)


def _guards(analysis: BirthAnalysis, bad_element: BadElement) -> Iterator[Candidate]:
    tap = analysis.tapped.taps[bad_element.birth.tap]
    found = element(analysis.tapped, bad_element.birth.tap, bad_element.index)
    if found is None or tap.visit is None or found.array.dtype == mx.complex64:
        return
    visit, name, dtype = tap.visit, found.name, found.array.dtype
    line = Scope.line_of(visit)
    if name in ops.AVERAGES or name == "linalg.norm":
        yield from _reduction_guards(visit, dtype, bool(tap.derivative))
    if (constant := causes.overflowing_constant(found)) is not None:
        smaller = math.copysign(_mask_value(dtype), constant)
        title = f"{smaller:g} in place of {constant:g}"
        typed = code.number_changed(visit, constant, smaller)
        yield _candidate(title, "same", typed, line, "replace number", constant, smaller)
    # With valid operands, as when a division by a small number overflows, no domain is at fault.
    elif name in ops.DOMAINS and (found.numbers() is None or causes.outside_domain(found)):
        guards = _domain_guards(visit, ops.DOMAINS[name], dtype, bool(tap.derivative))
        for guard in guards:
            stands_in = None if tap.derivative else _stand_in(guard, name, found.value)
            yield replace(guard, guarded=visit, stands_in=stands_in)
    elif name == "softmax" and (bad_element.birth.from_written or math.isnan(found.value)):
        axis = Reduction.of(visit.node).axis
        kept = f"({{x}} > -mx.inf).any({axis}, keepdims=True)"
        around = f"mx.where({kept}, {{call}}, 0)"
        typed = code.operand_changed(visit, 0, f"mx.where({kept}, {{x}}, 0)", around)
        yield _candidate(
            "0 for a row that is masked whole", "guard", typed, line, "zero masked rows"
        )
    elif name == ops.ATTENTION and isinstance(mask := found.call[1].get("mask"), mx.array):
        is_open = "mask" if mask.dtype == mx.bool_ else "(mask > -mx.inf)"
        typed = Code(
            f"kept = {is_open}.any(-1, keepdims=True); mask = mx.where(kept, mask, True); "
            "out = mx.where(kept, attention(...), 0)"
        )
        yield _candidate("0 for a query with no key", "guard", typed, line, "zero masked rows")
    elif name in ("exp", "expm1"):
        top = math.floor(math.log(mx.finfo(dtype).max))
        typed = code.operand_changed(visit, 0, f"mx.minimum({{x}}, {top})")
        title = f"{name}(minimum(x, {top}))"
        yield _candidate(title, "clip", typed, line, "clip operand", 0, None, top)
    elif tap.derivative and found.numbers() is None and any(map(_is_all_zero, found.call[0][:1])):
        eps, at = _epsilon(dtype), _position(visit, 0)
        typed = code.operand_changed(visit, 0, f"{{x}} + {eps:g}")
        yield _candidate(f"{name}(x + {eps:g})", "guard", typed, line, "add to operand", at, eps)
    elif math.isinf(found.value) and not tap.derivative and not bad_element.birth.from_written:
        limit = mx.finfo(dtype).max
        title = f"{name} clipped to the range of {dtype_name(dtype)}"
        typed = code.wrapped(visit, f"mx.clip({{call}}, {-limit:.6g}, {limit:.6g})")
        yield _candidate(title, "clip", typed, line, "clip", -limit, limit)


def _reduction_guards(visit: Visit, dtype: mx.Dtype, is_derivative: bool) -> Iterator[Candidate]:
    """Yield 0 for an average of too few elements, or an epsilon under the root of a norm or std."""
    name, line = ops.display_name(visit.node), Scope.line_of(visit)
    axis, keepdims, ddof, order = Reduction.of(visit.node)
    along = [] if axis is None else [f"axis={axis}"]
    along += ["keepdims=True"] if keepdims else []
    summed, shape = f"sum({', '.join(along)})", visit.node.inputs[0].shape or ()
    axes = range(len(shape)) if axis is None else [axis] if isinstance(axis, int) else axis
    # A matrix has another norm of order 2.
    is_euclidean = order in (None, "fro", "f") or (order == 2 and len(axes) == 1)
    if name in ops.AVERAGES and shape and math.prod(shape[n] for n in axes) <= ddof:
        count = "{x}.size" if axis is None else " * ".join(f"{{x}}.shape[{n}]" for n in axes)
        around = f"{{call}} if {count} > {ddof} else mx.zeros_like({{x}}.{summed})"
        typed, title = code.operand_changed(visit, 0, "{x}", around), f"0 for the {name} of too few"
        yield _candidate(f"{title} elements", "guard", typed, line, "zero if too few")
    elif is_derivative and (name == "std" or (name == "linalg.norm" and is_euclidean)):
        eps, call = _epsilon(dtype) ** 2, code.of(visit)
        title, square = "sum(x ** 2)", f"mx.square({call.operand(0)}).{summed}"
        if name == "std":
            given = [call.operand(0), *along, *([f"ddof={ddof}"] if ddof else [])]
            title, square = "var(x)", f"mx.var({', '.join(given)})"
        typed = call.in_line(f"mx.sqrt({square} + {eps:g})")
        guard = _candidate(f"sqrt({title} + {eps:g})", "guard", typed, line, "add under root", eps)
        yield replace(guard, guarded=visit)


def _stand_in(guard: Candidate, name: str, value: float) -> StandIn | None:
    """Return what a guard puts in place of an Inf, or None if the op has none on that edge."""
    is_quotient = name in ("rsqrt", "power") or ops.DOMAINS[name].only_not_zero
    if name in ops.CLOSED_DOMAINS or (is_quotient and name != "rsqrt" and math.isnan(value)):
        return None
    # 0 for 1 / 0 is a convention, as in a pseudo-inverse.
    is_zero = guard.edits[0].action == "double where" and math.isinf(value) and not is_quotient
    return "wrong" if is_zero else "plausible"


def _is_all_zero(operand: Any) -> bool:
    return isinstance(operand, mx.array) and not operand.any()


def _epsilon(dtype: mx.Dtype) -> float:
    return 1e-3 if dtype == mx.float16 else 1e-6


def _position(visit: Visit, operand: int) -> int:
    return 1 - operand if ops.is_reflected(visit.node) else operand


def _domain_guards(
    visit: Visit, domain: Domain, dtype: mx.Dtype, is_derivative: bool
) -> Iterator[Candidate]:
    """Yield an epsilon, a clamp and the double `where`, as far as each suits the domain."""
    name, eps, low, high = ops.display_name(visit.node), _epsilon(dtype), domain.low, domain.high
    line, at = Scope.line_of(visit), _position(visit, domain.operand)

    def spell(x: str) -> str:
        grouped = f"({x})" if x.startswith("x ") else x
        operators = {"divide": f"a / {grouped}", "power": f"{grouped} ** p"}
        return operators.get(name, f"{name}(a, {x})" if domain.operand else f"{name}({x})")

    def changed(form: str, action: str, *arguments: float | None) -> Candidate:
        typed = code.operand_changed(visit, domain.operand, form)
        title = spell(form.format(x="x").replace("mx.", ""))
        return _candidate(title, "guard", typed, line, action, at, *arguments)

    def double_where(inside: str, safe: float, *bounds: float | None) -> Candidate:
        title = f"double where: {spell('x')} if {inside}, else 0"
        test = inside.replace("x", "{x}").replace("|{x}|", "mx.abs({x})")
        inner, outer = f"mx.where({test}, {{x}}, {safe:g})", f"mx.where({test}, {{call}}, 0)"
        typed = code.operand_changed(visit, domain.operand, inner, outer)
        return _candidate(title, "guard", typed, line, "double where", at, safe, *bounds)

    if domain.only_not_zero or low == 0:
        yield changed(f"{{x}} + {eps:g}", "add to operand", eps)
    gap = eps if low == 0 else max(eps, 2 * mx.finfo(dtype).eps)
    # On the bound itself, some ops have a value and lack only a slope.
    gaps = [0, gap] if name in ops.CLOSED_DOMAINS and not is_derivative else [gap]
    if domain.only_not_zero or name == "power":
        yield double_where("x != 0", 1, None, None)
    if math.isfinite(high):
        for gap in gaps:
            form = f"mx.clip({{x}}, {low + gap:.7g}, {high - gap:.7g})"
            clamp = changed(form, "clip operand", low + gap, high - gap)
            yield replace(clamp, fallback=gap != gaps[0])
        yield double_where(f"|x| < {high:g}", (low + high) / 2, low, high)
    elif not domain.only_not_zero:
        for gap in gaps:
            clamp = changed(f"mx.maximum({{x}}, {low + gap:.7g})", "clip operand", low + gap, None)
            yield replace(clamp, fallback=gap != gaps[0])
        yield double_where(f"x > {low:g}", max(low, 0) + 1, low, None)


def _optimizer_state(visit: Visit) -> Iterator[Candidate]:
    """Yield the update in float32, with the weights cast back, if the op is part of one."""
    frame = next((f for f in visit.site.stack if f.function == _UPDATE), None)
    if frame is not None:
        scope, dtype = (
            Scope("function", (frame.file, frame.qualified_name)),
            visit.node.outputs[0].dtype,
        )
        typed = Code(
            "optimizer.update(model, tree_map(lambda g: g.astype(mx.float32), grads)); "
            f"model.set_dtype(mx.{dtype_name(dtype)})"
        )
        edit = edits.cast(NARROW, mx.float32, scope)
        yield Candidate("the optimizer's state in float32", (edit,), code=typed, keeps_weights=True)


def _wider(tapped: TappedRun, path: list[int]) -> Iterator[Candidate]:
    """Yield ever more of the program in float32, around the op at the start of the path."""
    visit = tapped.taps[path[0]].visit
    assert visit is not None
    name, line = ops.display_name(visit.node), Scope.line_of(visit)
    narrow = dtype_name(tapped.layouts[path[0]].dtype)
    if name not in ops.MOVES:
        typed = code.widened(code.of(visit), "float32", narrow)
        yield _in_float32(f"{name} in float32, cast back", typed, (line,), EVERYTHING)
    title, scope = _surroundings(tapped.graph, visit)
    is_update = any(frame.function == _UPDATE for frame in visit.site.stack)
    if scope != line and not is_update:  # whose moments would go back to 16 bits
        typed = _scope_widened(tapped, visit, scope, narrow)
        yield _in_float32(f"{title} in float32, cast back", typed, (scope,), EVERYTHING)
    forward = (i for i in path if tapped.taps[i].is_computed and not tapped.taps[i].derivative)
    # The first sum may only add a bias, as it does in a quantized layer.
    sums = islice((i for i in forward if op_name(tapped.taps[i]) == "add"), _SUMS_TRIED)
    residuals = ((i, _last_product_of_residual(tapped, i)) for i in sums)
    add, last = next((pair for pair in residuals if pair[1]), (None, None))
    if last is not None:
        # Products hold the weights and take the time, so they go back to the narrow dtype.
        back = "  # cast back for matmuls"
        if add == path[0]:
            text, frame = code.widened(code.of(visit), "float32")
            yield _in_float32(
                "the residual in float32", Code(text + back, frame), (line,), PRODUCTS
            )
        # Where the sum overflows first, what a later layer adds to it may be next.
        inner = last if add == path[0] else visit
        part, around = _surroundings(tapped.graph, inner)
        text, frame = _scope_widened(tapped, inner, around)
        typed = Code(text + back, frame)
        yield _in_float32(f"{part} and the residual in float32", typed, (around, line), PRODUCTS)
    typed = _scope_widened(tapped, visit, scope)
    if not is_update:
        yield _in_float32(f"{title} in float32, no cast back", typed, (scope,), None)


def _in_float32(
    title: str, typed: Code, scopes: tuple[Scope, ...], back: Scope | None
) -> Candidate:
    """Return a fix from whose scopes float32 spreads, except into the ops of `back`."""
    made = [edits.cast(NARROW, mx.float32, scope) for scope in scopes]
    if back is not None:
        made.append(Edit(replace(back, unless=scopes), "cast back"))
    return Candidate(title, tuple(made), back == EVERYTHING, back != EVERYTHING, code=typed)


def _scope_widened(tapped: TappedRun, visit: Visit, scope: Scope, back: str | None = None) -> Code:
    """Return the call with a float32 argument if that widens all of it, or else what to widen."""
    if scope.kind == "line":
        return code.dtype_changed(visit, dtype_name(visit.node.outputs[0].dtype), "float32")
    if (call := _call_around(visit)) is not None:
        calls = promotion.of_scope(tapped, scope, call.frame)
        if calls.one_cast_is_enough and (back is None or calls.one_narrow_result):
            return code.widened(call, "float32", back)
    first = next(each for each in tapped.by_visit if each and each in scope).node
    if scope.kind == "function":
        where = f"{visit.site.stack[-1].function}()"
    else:
        where = "layer" if visit.site.module_name else "model"
        if not all(mx.issubdtype(var.dtype, mx.floating) for var in first.inputs):  # as tokens
            comment = f"  # and cast the output to {back}" if back else ""
            return Code(f"{where}.set_dtype(mx.float32){comment}")
        where = f"the {where}"
    return Code(f"x = x.astype(mx.float32)  # every 16-bit array in {where}")


def _call_around(visit: Visit) -> code.Expression | None:
    """Return the call of the op's module or function, unless it has several arguments."""
    stack = visit.site.stack
    inner = [
        n for n, frame in enumerate(stack) if visit.site.module and frame.function == "__call__"
    ]
    depth = inner[-1] if inner else len(stack) - 1
    call = code.at_frame(stack[depth - 1] if depth > 0 else None)
    if call is None:
        return code.Expression("layer(x)", [(6, 7)], None) if inner else None
    # The line may call a transform of the function, and of several arguments any may be no array.
    is_direct = inner or call.text.partition("(")[0].rpartition(".")[2] == stack[-1].function
    return call if is_direct and len(call.spans) == 1 else None


def _surroundings(graph: Graph, visit: Visit) -> tuple[str, Scope]:
    """Return a name and a scope: the op's module in every layer, its function, or its line."""
    site = visit.site
    if site.module is not None:
        title, paths = _in_every_layer(graph, site.module)
        return title or site.module.class_name, Scope("modules", tuple(sorted(paths)))
    frame = site.stack[-1] if site.stack else None
    if frame is None or frame.function == "<module>":
        return ops.display_name(visit.node), Scope.line_of(visit)
    return f"{frame.function}()", Scope("function", (frame.file, frame.qualified_name))


def _last_product_of_residual(tapped: TappedRun, add: int) -> Visit | None:
    """Return the last matrix product in `f`, if the sum is `x + f(x)`."""
    made = sorted(parent for i in operands(tapped, add) for parent in tapped.parents[i])
    if len(made) != 2:
        return None
    branch = tapped.descendants(made[:1], tapped.ancestors(made[1:], tapped.values)) - {made[0]}
    visits = (tapped.taps[i].visit for i in sorted(branch, reverse=True))
    return next((visit for visit in visits if visit and visit in PRODUCTS), None)


def _in_every_layer(graph: Graph, module: ModulePath) -> tuple[str, set[str]]:
    """Return one name for the modules that have this one's place in each layer, and theirs."""
    pattern = in_any_layer(module.name())
    end = pattern[pattern.rfind("*") :] if "*." in pattern and pattern[-1] != "*" else None
    used = (node.site.module for node in walk(graph.nodes))
    names = {other.name() for other in used if other and other.class_name == module.class_name}
    patterns = {name: in_any_layer(name) for name in names}
    alike = {
        name for name, its in patterns.items() if its == pattern or (end and its.endswith(end))
    }
    if len(alike) == 1:
        return module.name(), alike
    return end if end and any(patterns[name] != pattern for name in alike) else pattern, alike

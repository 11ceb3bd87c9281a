"""The fixes worth trying for an origin.

To add one, yield a `Candidate` from `candidates`, or from `_guards` if it is for one op.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.dtypes import NARROW, dtype_name
from mlxnan.graph import ops
from mlxnan.graph.modules import ModulePath
from mlxnan.graph.nodes import Graph, Var
from mlxnan.graph.ops import Domain
from mlxnan.graph.walk import Visit, walk
from mlxnan.origin import causes
from mlxnan.origin.births import Birth, BirthAnalysis
from mlxnan.origin.search import BadElement, CausalPath
from mlxnan.replay import edits
from mlxnan.replay.edits import EVERYTHING, PRODUCTS, Edit, Scope
from mlxnan.replay.one_op import element
from mlxnan.replay.tapped_run import TappedRun, op_name, operands

ALL_FLOAT32 = (edits.cast(NARROW, mx.float32),)
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True)
class Candidate:
    """A fix to try: its title in the report, and its edits."""

    title: str
    edits: tuple[Edit, ...]
    casts_back: bool = False  # the results keep their dtypes
    fallback: bool = False  # worth a try only while nothing smaller has worked


def candidates(analysis: BirthAnalysis, causal_path: CausalPath) -> Iterator[Candidate]:
    """Yield the fixes to try, from the smallest edit to the largest."""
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
        yield from (replace(guard, fallback=True) for guard in _guards(analysis, causal_path.nan))
    if tap.visit is not None and causal_path.written is None and any(d in NARROW for d in dtypes):
        yield from _wider(tapped, causal_path.taps)
    behind = tapped.ancestors([origin.birth.tap], tapped.values)
    if tap.visit is not None and any(tapped.values[i].dtype in NARROW for i in behind):
        yield Candidate("everything in float32", ALL_FLOAT32)
        if mx.float16 in dtypes:
            yield Candidate("everything in bfloat16", (edits.cast([mx.float16], mx.bfloat16),))


def _candidate(title: str, scope: Scope, action: str, *arguments: float | None) -> Candidate:
    return Candidate(title, (Edit(scope, action, arguments),))


def _input(graph: Graph, var: Var) -> Scope:
    return Scope("input", (str(list(graph.inputs).index(var)),))


def _mask_value(dtype: mx.Dtype) -> float:
    """Return a number large enough to mask, to which a score can be added without overflow."""
    return 1e4 if dtype == mx.float16 else 1e9


def _finite_mask(analysis: BirthAnalysis, written: Birth, dtype: mx.Dtype) -> Candidate:
    tap, array = analysis.tapped.taps[written.tap], analysis.tapped.values[written.tap]
    value = min(_mask_value(dtype), _mask_value(array.dtype))
    sign = "-" if (array == -mx.inf).any() else ""
    scope = Scope.line_of(tap.visit) if tap.visit else _input(analysis.tapped.graph, tap.var)
    return _candidate(f"{sign}{value:g} in place of {sign}inf", scope, "replace inf", value)


def _clean_input(analysis: BirthAnalysis, var: Var, dtype: mx.Dtype) -> Candidate:
    held, large = analysis.tapped.graph.inputs[var], _mask_value(dtype)
    unnamed = "the earlier value" if held.source == "earlier" else "the data"
    array, name = held.array, analysis.names.of([var])[0] or unnamed
    scope, large = _input(analysis.tapped.graph, var), min(large, _mask_value(array.dtype))
    if masks.nan(array).any():
        return _candidate(f"0 for the NaN in {name}", scope, "zero nonfinite")
    title = f"{large:g}, with its sign, for the Inf in {name}"
    return _candidate(title, scope, "replace inf", large)


def _guards(analysis: BirthAnalysis, bad_element: BadElement) -> Iterator[Candidate]:
    tap = analysis.tapped.taps[bad_element.birth.tap]
    found = element(analysis.tapped, bad_element.birth.tap, bad_element.index)
    if found is None or tap.visit is None or found.array.dtype == mx.complex64:
        return
    visit, name, dtype = tap.visit, found.name, found.array.dtype
    line = Scope.line_of(visit)
    if (constant := causes.overflowing_constant(found)) is not None:
        smaller = math.copysign(_mask_value(dtype), constant)
        title = f"{smaller:g} in place of {constant:g}"
        yield _candidate(title, line, "replace number", constant, smaller)
    # With valid operands, as when a division by a small number overflows, no domain is at fault.
    elif name in ops.DOMAINS and (found.numbers() is None or causes.outside_domain(found)):
        yield from _domain_guards(visit, ops.DOMAINS[name], dtype)
    elif name in ("exp", "expm1"):
        top = math.floor(math.log(mx.finfo(dtype).max))
        yield _candidate(f"{name}(minimum(x, {top}))", line, "clip operand", 0, None, top)
    elif tap.derivative and found.numbers() is None and any(map(_is_all_zero, found.call[0][:1])):
        eps = _epsilon(dtype)
        yield _candidate(f"{name}(x + {eps:g})", line, "add to operand", _position(visit, 0), eps)
    elif math.isinf(found.value) and not tap.derivative and not bad_element.birth.from_written:
        limit = mx.finfo(dtype).max
        title = f"{name} clipped to the range of {dtype_name(dtype)}"
        yield _candidate(title, line, "clip", -limit, limit)


def _is_all_zero(operand: Any) -> bool:
    return isinstance(operand, mx.array) and not operand.any()


def _epsilon(dtype: mx.Dtype) -> float:
    return 1e-3 if dtype == mx.float16 else 1e-6


def _position(visit: Visit, operand: int) -> int:
    return 1 - operand if ops.is_reflected(visit.node) else operand


def _domain_guards(visit: Visit, domain: Domain, dtype: mx.Dtype) -> Iterator[Candidate]:
    """Yield an epsilon, a clamp and the double `where`, as far as each suits the domain."""
    name, eps, low, high = ops.display_name(visit.node), _epsilon(dtype), domain.low, domain.high
    line, at = Scope.line_of(visit), _position(visit, domain.operand)

    def spell(x: str) -> str:
        grouped = f"({x})" if x.startswith("x ") else x
        operators = {"divide": f"a / {grouped}", "power": f"{grouped} ** p"}
        return operators.get(name, f"{name}(a, {x})" if domain.operand else f"{name}({x})")

    def double_where(inside: str, *arguments: float | None) -> Candidate:
        title = f"double where: {spell('x')} if {inside}, else 0"
        return _candidate(title, line, "double where", at, *arguments)

    if domain.only_not_zero or low == 0:
        yield _candidate(spell(f"x + {eps:g}"), line, "add to operand", at, eps)
    gap = eps if low == 0 else max(eps, 2 * mx.finfo(dtype).eps)
    if domain.only_not_zero:
        yield double_where("x != 0", 1, None, None)
    elif math.isfinite(high):
        title = spell(f"clip(x, {low + gap:.7g}, {high - gap:.7g})")
        yield _candidate(title, line, "clip operand", at, low + gap, high - gap)
        yield double_where(f"|x| < {high:g}", (low + high) / 2, low, high)
    else:
        title = spell(f"maximum(x, {low + gap:.7g})")
        yield _candidate(title, line, "clip operand", at, low + gap, None)
        yield double_where(f"x > {low:g}", max(low, 0) + 1, low, None)


def _wider(tapped: TappedRun, path: list[int]) -> Iterator[Candidate]:
    """Yield ever more of the program in float32, around the op at the start of the path."""
    visit = tapped.taps[path[0]].visit
    assert visit is not None
    name, line = ops.display_name(visit.node), Scope.line_of(visit)
    if name not in ops.MOVES:
        yield _in_float32(f"{name} in float32, cast back", (line,), EVERYTHING)
    title, scope = _surroundings(tapped.graph, visit)
    if scope != line:
        yield _in_float32(f"{title} in float32, cast back", (scope,), EVERYTHING)
    forward = (i for i in path if tapped.taps[i].is_computed and not tapped.taps[i].derivative)
    add = next((i for i in forward if op_name(tapped.taps[i]) == "add"), None)
    if add is not None and (last := _last_product_of_residual(tapped, add)):
        # Products hold the weights and take the time, so they go back to the narrow dtype.
        if add == path[0]:
            yield _in_float32("the residual in float32", (line,), PRODUCTS)
        # Where the sum overflows first, what a later layer adds to it may be next.
        part, around = _surroundings(tapped.graph, last if add == path[0] else visit)
        yield _in_float32(f"{part} and the residual in float32", (around, line), PRODUCTS)
    yield _in_float32(f"{title} in float32, no cast back", (scope,), None)


def _in_float32(title: str, scopes: tuple[Scope, ...], back: Scope | None) -> Candidate:
    """Return a fix from whose scopes float32 spreads, except into the ops of `back`."""
    made = [edits.cast(NARROW, mx.float32, scope) for scope in scopes]
    if back is not None:
        made.append(Edit(replace(back, unless=scopes), "cast back"))
    return Candidate(title, tuple(made), casts_back=back == EVERYTHING, fallback=back != EVERYTHING)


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
    pattern = _LAYER_NUMBER.sub("*", module.name())
    end = pattern[pattern.rfind("*") :] if "*." in pattern and pattern[-1] != "*" else None
    used = (node.site.module for node in walk(graph.nodes))
    names = {other.name() for other in used if other and other.class_name == module.class_name}
    patterns = {name: _LAYER_NUMBER.sub("*", name) for name in names}
    alike = {
        name for name, its in patterns.items() if its == pattern or (end and its.endswith(end))
    }
    if len(alike) == 1:
        return module.name(), alike
    return end if end and any(patterns[name] != pattern for name in alike) else pattern, alike

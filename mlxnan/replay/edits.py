"""An edit of the program as data: a scope, the name of an action, and plain arguments.

Edits combine as a sequence, whose first is the outermost. To add an action, write a function of
`(visit, call, run)` and further arguments, and list it in `ACTIONS`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name, dtype_named
from mlxnan.core.source import headline_frame
from mlxnan.graph import functions, ops, trees
from mlxnan.graph.construct import copy_node
from mlxnan.graph.nodes import Call, Graph, Node, Var
from mlxnan.graph.walk import Visit
from mlxnan.replay.interpreter import Hook, Run, unchanged
from mlxnan.replay.rewrite import per_visit, run_by
from mlxnan.replay.taps import gradient_hook

Outputs = list[mx.array]
Bound = float | None

# Each kind of scope, with what its names are.
ScopeKind = Literal[
    "everything",
    "products",  # no names: matrix products, convolutions and attention
    "line",  # a `source_key`
    "modules",  # dotted paths, with all below them. `*` stands for one part.
    "function",  # a file and a qualified name, with all that the function calls
    "input",  # a position among the graph's inputs
]


def source_key(visit: Visit) -> tuple[str, ...]:
    """Return what all runs of one piece of source share: the op, the user's line and the last line.

    The frames between those two are left out, as an optimizer reaches each weight at another depth.
    """
    stack = visit.site.stack
    frames = (headline_frame(stack), stack[-1]) if stack else ()
    return visit.node.op, *(f"{f.file}:{f.line}:{f.column}-{f.end_column}" for f in frames)


@dataclass(frozen=True)
class Scope:
    """The ops that a `kind` and its `names` select, but for those in a scope of `unless`."""

    kind: ScopeKind
    names: tuple[str, ...] = ()
    unless: tuple["Scope", ...] = ()

    @staticmethod
    def line_of(visit: Visit) -> "Scope":
        """Return the scope of every run of a visit's source, in every layer and call."""
        return Scope("line", source_key(visit))

    def __contains__(self, visit: Visit) -> bool:
        return self._selects(visit) and not any(visit in other for other in self.unless)

    def _selects(self, visit: Visit) -> bool:
        if self.kind == "line":
            return visit.node.op == self.names[0] and source_key(visit) == self.names
        if self.kind == "modules":
            module = visit.site.module
            return module is not None and any(p.match(f"{module.name()}.") for p in self._patterns)
        if self.kind == "function":
            return any((f.file, f.qualified_name) == self.names for f in visit.site.stack)
        if self.kind == "products":
            name = ops.display_name(visit.node)
            return name in ops.PRODUCTS or name.startswith(("conv", "einsum", "fast.scaled_dot"))
        return self.kind == "everything"

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        prefixes = (f"{name}." if name else "" for name in self.names)
        return [re.compile(re.escape(prefix).replace(r"\*", "[^.]+")) for prefix in prefixes]


EVERYTHING, PRODUCTS = Scope("everything"), Scope("products")


def widener(narrow: list[mx.Dtype], wide: mx.Dtype) -> Callable[[Any], Any]:
    """Return a function that converts a leaf of a call: a narrow array, or a narrow dtype."""
    stream = mx.cpu if wide == mx.float64 else None

    def widen(leaf: Any) -> Any:
        if isinstance(leaf, mx.array):
            return leaf.astype(wide, stream=stream) if leaf.dtype in narrow else leaf
        return wide if isinstance(leaf, mx.Dtype) and leaf in narrow else leaf

    return widen


def _cast(visit: Visit, call: Call, run: Run, new: str, *old: str) -> Outputs:
    """Cast the op's own operands, so that no second copy of the model is ever held."""
    if ops.display_name(visit.node) == "view":  # which reads the bits of its operand
        return _cast_back(visit, call, run)
    return run(trees.map_leaves(widener(list(map(dtype_named, old)), dtype_named(new)), call))


def _cast_back(visit: Visit, call: Call, run: Run) -> Outputs:
    given = zip(trees.split(call)[1], visit.node.inputs, strict=True)
    return run(trees.fill(visit.node.template, (x.astype(var.dtype) for x, var in given)))


def _with_operand(call: Call, at: int, value: mx.array) -> Call:
    return (*call[0][:at], value, *call[0][at + 1 :]), call[1]


def _add_to_operand(visit: Visit, call: Call, run: Run, at: int, epsilon: float) -> Outputs:
    return run(_with_operand(call, at, call[0][at] + epsilon))


def _clip_operand(visit: Visit, call: Call, run: Run, at: int, low: Bound, high: Bound) -> Outputs:
    return run(_with_operand(call, at, mx.clip(mx.array(call[0][at]), low, high)))


def _double_where(
    visit: Visit, call: Call, run: Run, at: int, safe: float, low: Bound, high: Bound
) -> Outputs:
    """Give 0 where the operand is outside the bounds, or with no `low`, where it is 0."""
    x = mx.array(call[0][at])
    ok = x != 0 if low is None else (x > low) & (x < (mx.inf if high is None else high))
    ok = mx.stop_gradient(ok)
    return [mx.where(ok, y, 0) for y in run(_with_operand(call, at, mx.where(ok, x, safe)))]


def _move_stand_ins(visit: Visit, call: Call, run: Run) -> Outputs:
    """Change what a guard gives where the op alone is not finite."""
    args, kwargs = trees.map_arrays(mx.stop_gradient, call)  # a copy, as `/=` changes its operand
    plain = trees.arrays(functions.function_of(visit.node)(*args, **kwargs))
    return [
        y + mx.stop_gradient(mx.where(masks.bad(x), mx.where(y == 0, 16, y), 0))
        for x, y in zip(plain, run(call), strict=True)
    ]


def _replace_number(visit: Visit, call: Call, run: Run, old: float, new: float) -> Outputs:
    return run(
        trees.map_leaves(lambda x: new if isinstance(x, int | float) and x == old else x, call)
    )


def _on_floats(change: Callable[[mx.array], mx.array], outputs: Outputs) -> Outputs:
    return [change(x) if masks.is_float(x) else x for x in outputs]


def _clip(visit: Visit, call: Call, run: Run, low: Bound, high: Bound) -> Outputs:
    return _on_floats(lambda x: mx.clip(x, low, high), run(call))


def _replace_inf(visit: Visit, call: Call, run: Run, size: float) -> Outputs:
    return _on_floats(
        lambda x: mx.where(mx.isinf(x), mx.sign(mx.stop_gradient(x)) * size, x), run(call)
    )


def _replace_inf_unevenly(visit: Visit, call: Call, run: Run, size: float) -> Outputs:
    """Give neighbours different numbers, which no result feels unless a masked entry counts."""

    def replaced(x: mx.array) -> mx.array:
        sizes = (size * (1 + mx.arange(x.size).reshape(x.shape) % 11 / 11)).astype(x.dtype)
        return mx.where(mx.isinf(x), mx.sign(mx.stop_gradient(x)) * sizes, x)

    return _on_floats(replaced, run(call))


def _zero_masked_rows(visit: Visit, call: Call, run: Run) -> Outputs:
    """Give 0 for each row of a softmax, or query of an attention, that is masked whole."""
    args, kwargs = call
    is_attention = visit.node.op == ops.ATTENTION
    scores = kwargs["mask"] if is_attention else args[0]
    axis = -1 if is_attention else kwargs.get("axis", args[1] if args[1:] else None)
    is_open = scores if scores.dtype == mx.bool_ else scores > -mx.inf
    kept = mx.stop_gradient(is_open.any(axis, keepdims=True))
    opened = mx.where(kept, scores, mx.ones((), scores.dtype))
    call = (args, kwargs | {"mask": opened}) if is_attention else _with_operand(call, 0, opened)
    return [mx.where(kept, y, 0) for y in run(call)]


class Reduction(NamedTuple):
    """The settings of a `linalg.norm`, `mean`, `var` or `std`, or the axis of a `softmax`."""

    axis: int | Sequence[int] | None
    keepdims: bool
    ddof: int
    ord: float | str | None

    @staticmethod
    def of(node: Node) -> "Reduction":
        """Return those of a recorded call."""
        args, kwargs = node.template
        is_norm = ops.display_name(node) == "linalg.norm"
        names = ("ord", "axis", "keepdims") if is_norm else ("axis", "keepdims", "ddof")
        given = dict(zip(names, args[1:], strict=False)) | kwargs
        ddof = given.get("ddof") or given.get("correction") or 0
        return Reduction(given.get("axis"), given.get("keepdims", False), ddof, given.get("ord"))


def _add_under_root(visit: Visit, call: Call, run: Run, epsilon: float) -> Outputs:
    """Compute a Euclidean norm or a `std` as the root of its square and an epsilon."""
    x, (axis, keepdims, ddof, _) = trees.arrays(call)[0], Reduction.of(visit.node)
    if ops.display_name(visit.node) == "std":
        return [mx.sqrt(mx.var(x, axis, keepdims, ddof) + epsilon)]
    return [mx.sqrt(mx.square(x).sum(axis, keepdims) + epsilon)]


def _zero_if_too_few(visit: Visit, call: Call, run: Run) -> Outputs:
    """Give 0 for an average that would divide by a count of 0."""
    (y,) = run(call)
    has_enough = trees.arrays(call)[0].size > Reduction.of(visit.node).ddof * y.size
    return [y if has_enough else mx.zeros_like(y)]


def _widen_integers(visit: Visit, call: Call, run: Run, old: str, new: str) -> Outputs:
    return run(trees.map_leaves(widener([dtype_named(old)], dtype_named(new)), call))


def _zero_nonfinite(visit: Visit, call: Call, run: Run) -> Outputs:
    return _on_floats(lambda x: mx.where(masks.bad(x), 0, x), run(call))


def _barrier_on_numbers(visit: Visit, call: Call, run: Run) -> Outputs:
    dtype = next((x.dtype for x in trees.arrays(call) if masks.is_float(x)), None)

    def hidden(leaf: Any) -> Any:
        return mx.contiguous(mx.array(leaf, dtype)) if type(leaf) in (int, float) else leaf

    return run(call if dtype is None else trees.map_leaves(hidden, call))


ACTIONS: dict[str, Callable[..., Outputs]] = {
    "cast": _cast,
    "cast back": _cast_back,  # the operands, to their recorded dtypes
    "add to operand": _add_to_operand,
    "clip operand": _clip_operand,
    "double where": _double_where,
    "move stand-ins": _move_stand_ins,
    "replace number": _replace_number,
    "clip": _clip,
    "replace inf": _replace_inf,
    "replace inf unevenly": _replace_inf_unevenly,
    "zero masked rows": _zero_masked_rows,
    "add under root": _add_under_root,
    "zero if too few": _zero_if_too_few,
    "widen integers": _widen_integers,
    "zero nonfinite": _zero_nonfinite,
    # A barrier ends a fused kernel.
    "barrier after": lambda visit, call, run: list(map(mx.contiguous, run(call))),
    "barrier before": lambda visit, call, run: run(trees.map_arrays(mx.contiguous, call)),
    "barrier on numbers": _barrier_on_numbers,
    "barrier on gradient": lambda v, call, run: [
        gradient_hook(x, mx.contiguous) for x in run(call)
    ],
}


@dataclass(frozen=True)
class Edit:
    """One change of the source, such as `Edit(Scope("modules", ("mlp",)), "clip", (-9, 9))`."""

    scope: Scope
    action: str
    arguments: tuple[float | str | None, ...] = ()

    def run(self, visit: Visit, call: Call, run: Run) -> Outputs:
        """Run one op with the action applied, whatever the scope."""
        return ACTIONS[self.action](visit, call, run, *self.arguments)


def cast(old: Sequence[mx.Dtype], new: mx.Dtype, scope: Scope = EVERYTHING) -> Edit:
    """Return the edit that computes in `new` where the program has one of the `old` dtypes."""
    return Edit(scope, "cast", tuple(map(dtype_name, (new, *old))))


def hook_for(edits: Sequence[Edit]) -> Hook:
    """Return a hook that applies edits to ops. Those of inputs are left to `edited_inputs`."""

    def hook(visit: Visit, call: Call, run: Run) -> Outputs:
        for edit in reversed(edits):
            if visit in edit.scope:
                run = partial(edit.run, visit, run=run)
        return run(call)

    return hook


def edited_inputs(graph: Graph, edits: Sequence[Edit]) -> dict[Var, mx.array]:
    """Return the new array of each input that is edited, as the output of an identity op."""
    arrays: dict[Var, mx.array] = {}
    for edit in (edit for edit in reversed(edits) if edit.scope.kind == "input"):
        var = list(graph.inputs)[int(edit.scope.names[0])]
        call: Call = (arrays.get(var, graph.inputs[var].array),), {}
        (arrays[var],) = edit.run(Visit(copy_node(var, var)), call, trees.arrays)
    return arrays


def rewritten(graph: Graph, edits: Sequence[Edit], inner: Hook = unchanged) -> Graph:
    """Return a graph with edits around an `inner` hook, which can be diagnosed but not compiled."""
    hook, arrays = hook_for(edits), edited_inputs(graph, edits)

    def hooked(visit: Visit) -> Node:
        real = functions.function_of(visit.node)

        def run(call: Call) -> Outputs:
            return trees.arrays(real(*call[0], **call[1]))

        def function(*args: Any, **kwargs: Any) -> Outputs:
            return hook(visit, (args, kwargs), lambda call: inner(visit, call, run))

        return run_by(visit.node, function)

    inputs = {var: replace(graph.inputs[var], array=array) for var, array in arrays.items()}
    return per_visit(Graph(graph.inputs | inputs, graph.nodes), hooked)

"""The ops that make finite values of NaN, and which elements of an operand they must not get."""

import enum
import math
from typing import NamedTuple

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.checks.masks import Mask
from mlxnan.graph import indexing, ops, trees
from mlxnan.graph.nodes import Call, Node, Var
from mlxnan.graph.ops import ATTENTION, CASTS, QUANTIZERS, SAMPLER
from mlxnan.replay import safety
from mlxnan.report.sections.silent import SilentKind

_MOST_QUERIES = 8  # for which Metal runs the attention kernel that skips masked keys
# Those that work along an axis: their leading parameters, and the axis if none is given.
_ALONG: dict[str, tuple[str, int | None]] = {
    **dict.fromkeys(("argmax", "argmin"), ("a axis", None)),
    **dict.fromkeys(("sort", "argsort", SAMPLER), ("a axis", -1)),
    **dict.fromkeys(("partition", "argpartition", "topk"), ("a k axis", -1)),
}
_OTHERS = (*QUANTIZERS, "random.bernoulli")
_TRUTHS = {op: name for name in ops.TESTS | ops.COMPARISONS for op in (name, f"array.__{name}__")}
_TRUTHS["sign"] = "sign"  # is (x > 0) - (x < 0), and so 0 for NaN
# The swallowers whose first output need not be integers, by `Node.op`.
OF_FLOATS = frozenset({"sort", "partition", "topk", "random.bernoulli", *_TRUTHS, *safety.SOLVERS})


class Role(enum.Enum):
    """What an op does with a NaN."""

    TEST = "looks for it"
    COMPARISON = "gives False for it"
    SOLVER = "raises, or ends the process"
    CHOICE = "gives a meaningless value"


class Bad(NamedTuple):
    """The elements of an operand that may make the output meaningless."""

    kind: SilentKind
    mask: Mask


def role_of(node: Node) -> Role:
    """Return what an op would do with a NaN, if it is a swallower."""
    if (name := _TRUTHS.get(node.op)) is None:
        return Role.SOLVER if node.op in safety.SOLVERS else Role.CHOICE
    args, kwargs = node.template
    with_inf = any(isinstance(x, float) and math.isinf(x) for x in args)
    with_itself = len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
    is_a_test = name in ops.TESTS or with_inf or with_itself or kwargs.get("equal_nan")
    return Role.TEST if is_a_test else Role.COMPARISON


def may_swallow(op: str) -> bool:
    """Return whether a `Node.op` picks by value, compares or casts, and so may hide a NaN."""
    name = op.removeprefix("array.")
    return name in _ALONG or name in _OTHERS or name in CASTS or op in _TRUTHS


def operands(node: Node) -> list[Var]:
    """Return the operands in which the op would swallow a NaN."""
    floats = [var for var in node.inputs if mx.issubdtype(var.dtype, mx.inexact)]
    if not floats:
        return []
    if node.op in safety.SOLVERS:
        matrix = safety.matrix_of(node.op, trees.fill(node.template, node.inputs))
        return [matrix] if isinstance(matrix, Var) else []
    if node.op in _TRUTHS:
        return [] if node.template[1].get("equal_nan") else list(dict.fromkeys(floats))
    if is_only_on_a_gpu(node):
        return _swallowed_on_a_gpu(node) if node.device != mx.Device(mx.cpu) else []
    name = ops.display_name(node)
    if name in _ALONG or name in _OTHERS:
        return floats[:1]
    scatters = name in ("setitem", "put_along_axis") or name.startswith("at.")
    casts = (name in CASTS or scatters) and mx.issubdtype(node.outputs[0].dtype, mx.integer)
    return floats if casts else []


def is_only_on_a_gpu(node: Node) -> bool:
    """Return whether it is an op that passes NaN on, except in some of Metal's kernels."""
    is_scatter = node.op in ("array.at.maximum", "array.at.minimum")
    return node.op == ATTENTION or (is_scatter and node.outputs[0].dtype == mx.float32)


def _swallowed_on_a_gpu(node: Node) -> list[Var]:
    """Return the updates of a scatter, or the additive mask of an attention that decodes."""
    args, kwargs = trees.fill(node.template, node.inputs)
    if node.op != ATTENTION:
        operand = args[-1]
    elif (shape := node.inputs[0].shape) is None or shape[-2] <= _MOST_QUERIES:
        operand = kwargs.get("mask")
    else:
        return []
    is_float = isinstance(operand, Var) and mx.issubdtype(operand.dtype, mx.floating)
    return [operand] if is_float else []


def axis_of(node: Node, call: Call) -> int | None:
    """Return the op's axis from the end, which `vmap` does not move. None if it has none."""
    if (name := ops.display_name(node)) not in _ALONG:
        return None
    names, default = _ALONG[name]
    given = indexing.by_name(names, call)
    axis: int | None = given["axis"][1] if "axis" in given else default
    rank = len(_first_operand(call).shape)
    return None if axis is None or not rank else axis % rank - rank


def _first_operand(call: Call) -> mx.array:
    args, kwargs = call
    return args[0] if args else kwargs.get("a", kwargs.get("logits"))


def choices(node: Node, call: Call) -> int:
    """Return how many positions an op that gives positions can choose from."""
    shape, axis = _first_operand(call).shape, axis_of(node, call)
    return int(math.prod(shape) if axis is None else shape[axis])


def works_along_an_axis(node: Node) -> bool:
    """Return whether the op sorts or picks along an axis."""
    return ops.display_name(node) in _ALONG


def bad_elements(node: Node, operand: mx.array, axis: int | None) -> Bad | None:
    """Return what the op must not get: NaN, and the Inf that it cannot tell from another value."""
    name, role, counts = ops.display_name(node), role_of(node), checks.statistics(operand)
    infinite = counts.posinf + counts.neginf
    if role is Role.SOLVER:
        mask = safety.unsolvable(node.op, trees.fill(node.template, node.inputs), operand)
        return Bad("unsolvable", mask) if mask.any() else None
    if role is Role.TEST or (role is Role.COMPARISON and infinite and operand.size == 1):
        return Bad("tested", masks.bad(operand))
    if counts.nan:
        return Bad("compared" if role is Role.COMPARISON else "swallowed", masks.nan(operand))
    if infinite and name in QUANTIZERS:
        return Bad("swallowed", masks.bad(operand))
    axis = -1 if name == ATTENTION and operand.ndim else axis
    if name in (SAMPLER, ATTENTION) and axis is not None and infinite >= operand.shape[axis]:
        rows = masks.bad(operand).all(axis=axis, keepdims=True)
        if rows.any():
            return Bad("no-finite-logit", mx.broadcast_to(rows, operand.shape))
    if name in CASTS or (name in ops.POSITIONS and _has_a_tie(name, operand, axis)):
        return Bad("overflow", masks.inf(operand))
    return None


def _has_a_tie(name: str, operand: mx.array, axis: int | None) -> bool:
    """Return whether Infs tie for first place. Masked logits tie too, but for the last."""
    if name in ops.SORTS and operand.dtype != mx.float16:
        return False
    best = -mx.inf if name == "argmin" else mx.inf
    ties = (operand == best).sum(axis) > 1
    if name in ops.SORTS:
        ties |= (operand == -best).sum(axis) > 1
    return bool((ties | masks.inf(operand).all(axis)).any())

"""Finds the numbers in a graph that stand for infinity, and the values that carry them."""

import math
import os
from dataclasses import dataclass, field

import mlx.core as mx

from mlxnan import checks
from mlxnan.core.precision_plan import MASK_OPS, MaskChange
from mlxnan.graph import ops, trees
from mlxnan.graph.nodes import Call, Graph
from mlxnan.graph.walk import Visit
from mlxnan.headroom import mask_constants
from mlxnan.origin import mask_overflow
from mlxnan.planning.flow import Flattened, Value
from mlxnan.replay.interpreter import Run, replay

_FINITE = 1e4  # large enough to mask, and a score can be added to it
_END_A_MASK = ("softmax", "exp", "logsumexp", "max", "sigmoid", "logaddexp")


@dataclass
class Masks:
    """The masks of one graph."""

    # The size of the smallest constant that each value may hold. Anything near it is no activation.
    carried: dict[Value, float] = field(default_factory=dict)
    changes: set[MaskChange] = field(default_factory=set)  # that a plan could make
    overflowing: set[MaskChange] = field(default_factory=set)  # whose constant float16 makes Inf


def change_at(visit: Visit, number: float) -> MaskChange | None:
    """Return the change that would replace a number which is given to an op, if a plan can."""
    name, stack = ops.display_name(visit.node), visit.site.stack
    if name not in MASK_OPS or not stack:
        return None
    file, new = os.path.basename(stack[-1].file), math.copysign(_FINITE, number)
    return MaskChange(file, stack[-1].function, name, float(number), new)


def find(graph: Graph, flat: Flattened) -> Masks:
    """Return the masks of a graph. Only the operands of a large factor are computed for it."""
    found, constants = Masks(), _constants(graph, flat)
    sources: dict[Value, set[MaskChange]] = {}
    weights = set(flat.weights.values())
    for var, given in graph.inputs.items():
        value = flat.values[var]
        if value.is_float and value not in weights and given.source in ("data", "earlier"):
            with_mask = mask_constants.in_data(given.array, checks.statistics(given.array), ())
            if with_mask is not None:
                found.carried[value] = abs(with_mask)
    for visit, op in flat.ops.items():
        sizes = [found.carried[value] for value in op.inputs if value in found.carried]
        changes = {change for value in op.inputs for change in sources.get(value, ())}
        if visit in constants:
            sizes.append(abs(number := constants[visit]))
            if abs(number) > 2 * _FINITE and (change := change_at(visit, number)):
                changes.add(change)
        found.changes |= changes
        if any(value.dtype == "float16" for value in op.outputs):
            limit = mx.finfo(mx.float16).max
            found.overflowing |= {c for c in changes if limit < abs(c.old) < math.inf}
        if sizes and not op.is_product and op.name not in _END_A_MASK:
            for value in (value for value in op.outputs if value.is_float):
                found.carried[value], sources[value] = min(sizes), changes
    return found


def _constants(graph: Graph, flat: Flattened) -> dict[Visit, float]:
    """Return the mask constant of each op that writes one."""
    found, factors = {}, {}
    for visit, op in flat.ops.items():
        numbers = mask_overflow.constants(visit.node)
        numbers += [x for x in trees.leaves(visit.node.template) if _is_infinite(x)]
        if not numbers or not any(value.is_float for value in op.outputs):
            continue
        if op.name == "multiply":
            factors[visit] = numbers[0]
        elif (number := min(numbers)) < 0 or op.name == "subtract":
            found[visit] = number
    is_zero_or_one = {}

    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        if visit in factors and not is_vectorised(visit):
            size = mx.abs(trees.arrays(call)[0])
            is_zero_or_one[visit] = ((size == 0) | (size == 1)).all()
        return run(call)

    if factors:
        replay(graph, [], hook)
    return found | {v: x for v, x in factors.items() if is_zero_or_one.get(v, x < -_FINITE)}


def _is_infinite(leaf: object) -> bool:
    return isinstance(leaf, float) and math.isinf(leaf)


def is_vectorised(visit: Visit) -> bool:
    """Return whether an op runs under `vmap`, whose inner arrays cannot be evaluated."""
    return any(outer.node.op == "vmap" for outer in visit.ancestry())

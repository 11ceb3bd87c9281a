"""Chooses the floats by which an evaluation is compared with float32.

Integers and booleans cannot be: they hide a NaN, and a label flips at the smallest error. So the
floats that they were made from stand in for them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mlxnan.graph import ops
from mlxnan.graph.nodes import Var
from mlxnan.graph.walk import Visit
from mlxnan.planning.flow import Flattened, Value
from mlxnan.planning.mask_sites import is_vectorised
from mlxnan.silent.swallowers import Role, role_of

_ROUNDINGS = ("round", "floor", "ceil", "trunc", "sign")


class Operand(NamedTuple):
    """An array as it reaches an op, after any cast that a plan puts on the way."""

    visit: Visit
    position: int


Target = Var | Operand


@dataclass(frozen=True)
class Targets:
    """What to measure in one evaluation."""

    inner: list[Target]  # that the program does not read, so that only a replay gives them
    compared: set[Target]  # any other need only be finite
    is_hidden: bool  # all that could be compared is under `vmap`


def find(flat: Flattened, results: list[Var]) -> Targets:
    """Return the float results, the scores of each choice, and the floats behind other results."""
    discrete = _discrete(flat)
    behind = list(_behind(flat, discrete, {flat.values[var] for var in results}))
    seen = [operand for operand in behind if not is_vectorised(operand.visit)]
    is_hidden = len(seen) < len(behind)
    scores: list[Target] = [
        Operand(visit, 0)
        for visit, op in flat.ops.items()
        if op.name in ops.POSITIONS and op.inputs and op.inputs[0].is_float
        if not is_vectorised(visit)
    ]
    # A test may well be for a NaN that the program expects, so it counts only if nothing else does.
    tested: list[Target] = [x for x in seen if role_of(x.visit.node) is Role.TEST]
    inner = scores + [x for x in seen if role_of(x.visit.node) is not Role.TEST]
    floats = [var for var in results if _is_comparable(flat.values[var])]
    read = [var for var in floats if is_hidden or flat.values[var] not in discrete]
    compared = {*scores, *_forward(flat, [*read, *inner])}
    if not compared:
        last = _forward(flat, [*tested, *_losses(flat)])
        inner, compared = inner + last, set(last)
    return Targets(list(dict.fromkeys(inner)), compared, is_hidden and not compared)


def value_of(flat: Flattened, target: Target) -> Value:
    """Return a target's place in the flow."""
    if isinstance(target, Operand):
        return flat.ops[target.visit].inputs[target.position]
    return flat.values[target]


def _forward(flat: Flattened, targets: list[Target]) -> list[Target]:
    return [target for target in targets if not value_of(flat, target).is_derivative]


def _is_comparable(value: Value) -> bool:
    return value.is_float and value.dtype != "float64"  # which a GPU cannot subtract


def _discrete(flat: Flattened) -> set[Value]:
    """Return the values that cannot be compared, with floats that were only rounded or chosen."""
    found = {value for value in flat.values.values() if not _is_comparable(value)}
    for op in flat.ops.values():
        passes_on = op.name in ops.MOVES or op.name in ("clip", "where")
        if op.name in _ROUNDINGS or (passes_on and op.inputs and found.issuperset(op.inputs)):
            found.update(op.outputs)
    return found


def _behind(flat: Flattened, discrete: set[Value], results: set[Value]) -> Iterator[Operand]:
    """Yield the last floats that the evaluation computed on the way to its discrete results."""
    wanted = results & discrete
    for visit, op in reversed(flat.ops.items()):
        if wanted.isdisjoint(op.outputs) or op.name in ops.READ_ONLY_A_SHAPE:
            continue
        is_a_check = op.name in ops.TESTS or op.name in ops.COMPARISONS
        for position, value in enumerate(op.inputs):
            if value in discrete:
                wanted.add(value)
            # A loss scaler checks gradients because they may overflow.
            elif value.producer is not None and not (is_a_check and value.is_derivative):
                yield Operand(visit, position)


def _losses(flat: Flattened) -> Iterator[Var]:
    """Yield what was differentiated, for an evaluation whose results are all gradients."""
    for visit in flat.operands:
        if visit.node.op in ops.DIFFERENTIATE and not is_vectorised(visit):
            outputs = visit.node.bodies[0].outputs[:1]
            yield from (var for var in outputs if _is_comparable(flat.values[var]))

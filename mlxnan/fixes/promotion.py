"""Tells whether a cast of a call's one argument widens all that a replay of its scope widened."""

import itertools
from typing import NamedTuple

from mlxnan.checks.dtypes import NARROW
from mlxnan.core.source import Frame
from mlxnan.graph import ops
from mlxnan.graph.nodes import Node, Var
from mlxnan.graph.walk import visits
from mlxnan.replay.edits import Scope
from mlxnan.replay.tapped_run import TappedRun


class Calls(NamedTuple):
    """What holds for every call of a function or module."""

    one_cast_is_enough: bool
    one_narrow_result: bool  # and no other, so that `.astype` on the call casts it back


def of_scope(tapped: TappedRun, scope: Scope, caller: Frame | None) -> Calls:
    """Follow dtype promotion through a scope's ops. A line can change only the calls it makes."""
    every = list(visits(tapped.graph.nodes))
    plain = [(visit in scope, visit) for visit in every if not visit.node.bodies]
    read_outside = {var for is_in, visit in plain if not is_in for var in visit.node.inputs}
    read_outside.update(tapped.results, *(b.outputs for v in every for b in v.node.bodies))
    is_enough = is_one_result = True
    for is_in, group in itertools.groupby(plain, key=lambda pair: pair[0]):
        if is_in:
            call = [visit for _, visit in group]
            is_enough &= caller is None or all(caller in visit.site.stack for visit in call)
            is_enough &= _spreads([visit.node for visit in call])
            results = [var for visit in call for var in visit.node.outputs if var in read_outside]
            is_one_result &= len(results) == 1 and results[0].dtype in NARROW
    return Calls(is_enough, is_one_result)


def _spreads(nodes: list[Node]) -> bool:
    """Return whether the ops read one 16-bit array beside weights, and all compute from it."""
    made = {var for node in nodes for var in node.outputs}
    read = (var for node in nodes for var in node.inputs if var not in node.weights)
    wide: set[Var] = {var for var in read if var.dtype in NARROW and var not in made}
    if len(wide) != 1:
        return False
    for node in nodes:
        if not any(var.dtype in NARROW for var in node.outputs):
            continue
        name, stack = ops.display_name(node), node.site.stack
        # MLX's layers cast to the dtype of their input. The program may name one.
        if name == "astype" and not (stack and stack[-1].in_mlx):
            return False
        if not wide.isdisjoint(node.inputs):
            wide.update(node.outputs)
        elif name not in ops.MOVES:
            return False
    return True

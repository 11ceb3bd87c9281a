"""Replays several calls of compiled functions, each fed by the one before."""

from collections.abc import Iterable, Iterator, Sequence

import mlx.core as mx

from mlxnan.graph import devices
from mlxnan.graph.nodes import Trace
from mlxnan.replay.edits import Edit, hook_for
from mlxnan.replay.program import Program

# Each operand itself, or its position among the outputs of the call before. Where the list ends
# early, the rest is the state as that call left it.
Sources = Sequence["mx.array | int"]


def replay_steps(
    calls: Iterable[tuple[Trace, Sources]], edits: Sequence[Edit] = ()
) -> Iterator[tuple[list[mx.array], list[mx.array]]]:
    """Yield the operands and the evaluated outputs of each call.

    With no edit the calls run compiled, as the program's did. With one they run eagerly, since
    only an eager replay guards MLX against values that crash it.
    """
    if any(edit.scope.kind == "input" for edit in edits):
        raise ValueError("an edit of an input belongs to one evaluation, not to several steps")
    outputs: list[mx.array] = []
    for trace, sources in calls:
        operands = [outputs[x] if isinstance(x, int) else x for x in sources]
        operands += outputs[len(outputs) - (len(trace.kinds) - len(operands)) :]
        program = Program.of(trace, operands)
        outputs = program.call(operands, hook_for(edits)) if edits else program.compiled()
        devices.evaluate(outputs)
        yield operands, outputs

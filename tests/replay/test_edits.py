"""Edits are data, and do to a replay what the same change of the source does."""

import pickle

import mlx.core as mx
import mlx.nn as nn
import pytest
from replay.replaying import recorded

from mlxnan.graph.walk import visits, walk
from mlxnan.replay import edits
from mlxnan.replay.edits import EVERYTHING, Edit, Scope
from mlxnan.replay.interpreter import replay
from mlxnan.replay.steps import replay_steps

X = mx.array([0.0, 16.0])


def line_of(graph, op):
    return Scope.line_of(next(visit for visit in visits(graph.nodes) if visit.node.op == op))


def result(graph, wanted, changes):
    """The same by a hook and by a rewritten graph."""
    (hooked,) = replay(graph, wanted, edits.hook_for(changes), edits.edited_inputs(graph, changes))
    assert hooked.tolist() == replay(edits.rewritten(graph, changes), wanted)[0].tolist()
    return hooked.tolist()


def root(x):
    return mx.sqrt(x)


def test_pickled_edits_apply_in_order_to_another_recording():
    line = line_of(recorded(root, X)[0], "sqrt")
    made = Edit(line, "add to operand", (0, 9)), Edit(line, "clip operand", (0, None, 16.0))
    assert result(*recorded(root, X), pickle.loads(pickle.dumps(made))) == [3, 4]
    assert result(*recorded(root, X), made[::-1]) == [3, 5]
    assert result(*recorded(lambda x: mx.sqrt(x), X), made) == [0, 4]


def test_an_input_is_edited_by_its_position():
    graph, wanted = recorded(root, mx.array([mx.nan, 4.0]))
    assert result(graph, wanted, [Edit(Scope("input", ("0",)), "zero nonfinite")]) == [0, 2]


class Doubling(nn.Module):
    def __call__(self, x):
        return x * 2


@pytest.mark.parametrize(
    ("names", "unless", "factor"),
    [("layers.*", (), 9), ("layers.1", (), 6), ("layer", (), 4), ("", ("layers.0",), 6)],
)
def test_modules_are_chosen_by_a_pattern(names, unless, factor):
    model = nn.Sequential(Doubling(), Doubling())
    scope = Scope("modules", (names,), (Scope("modules", unless),))
    changes = [Edit(scope, "replace number", (2, 3))]
    assert result(*recorded(model, X), changes) == [0, 16 * factor]


def test_several_steps_carry_an_edit_forward_in_their_state():
    graph, _ = recorded(lambda x: mx.compile(lambda state: state * 100)(x), mx.ones(1, mx.float16))
    (trace,) = [node.trace for node in walk(graph.nodes) if node.trace]
    calls = [(trace, [mx.ones(1, mx.float16)]), (trace, [0]), (trace, [])]

    def states(*changes):
        return [outputs[0].item() for _, outputs in replay_steps(calls, changes)]

    assert states() == [100, 10_000, mx.inf]
    assert states(edits.cast([mx.float16], mx.float32)) == [100, 10_000, 1_000_000]
    assert states(Edit(EVERYTHING, "replace number", (100, 2))) == [2, 4, 8]
    with pytest.raises(ValueError, match="one evaluation"):
        states(Edit(Scope("input", ("0",)), "zero nonfinite"))

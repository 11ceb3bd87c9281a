"""Edits are data, and do to a replay what the same change of the source does."""

import json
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


def test_saved_edits_apply_in_order_to_another_recording():
    line = line_of(recorded(root, X)[0], "sqrt")
    made = Edit(line, "add to operand", (0, 9)), Edit(line, "clip operand", (0, None, 16.0))
    for loaded in edits.from_json(edits.to_json(made)), pickle.loads(pickle.dumps(made)):
        assert loaded == made
        assert result(*recorded(root, X), loaded) == [3, 4]
    assert result(*recorded(root, X), made[::-1]) == [3, 5]
    assert result(*recorded(lambda x: mx.sqrt(x), X), made) == [0, 4]


def test_an_input_is_edited_by_its_position():
    graph, wanted = recorded(root, mx.array([mx.nan, 4.0]))
    assert result(graph, wanted, [Edit(Scope("input", ("0",)), "zero nonfinite")]) == [0, 2]
    with pytest.raises(ValueError, match="input 1, of only 1"):
        edits.edited_inputs(graph, [Edit(Scope("input", ("1",)), "zero nonfinite")])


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
    changes = edits.from_json(edits.to_json([Edit(scope, "replace number", (2, 3))]))
    assert result(*recorded(model, X), changes) == [0, 16 * factor]


GOOD = {"scope": {"kind": "everything", "names": [], "unless": []}, "action": "clip"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": "explode"}, "an action must be one of"),
        ({"arguments": [1]}, "'clip' takes"),
        ({"arguments": ["1", 2]}, "'clip' takes"),
        ({"action": "cast", "arguments": ["float32", "float8"]}, "'cast' takes"),
        ({"action": "cast", "arguments": []}, "'cast' takes"),
        ({"arguments": 1}, "expected an object"),
        ({"extra": 1}, "expected an object"),
        ({"scope": {"kind": "everything"}}, "expected an object"),
        ({"scope": GOOD["scope"] | {"kind": "layer"}}, "kind must be one of"),
        ({"scope": GOOD["scope"] | {"kind": "line"}}, "cannot have the names"),
        ({"scope": GOOD["scope"] | {"kind": "input", "names": [0]}}, "cannot have the names"),
    ],
)
def test_a_bad_edit_is_refused_with_the_reason(change, message):
    with pytest.raises(ValueError, match=message):
        edits.from_json(json.dumps([GOOD | {"arguments": [0, 1]} | change]))


@pytest.mark.parametrize("text", ["", "{}", "[1]"])
def test_text_that_is_no_list_of_edits_is_refused(text):
    with pytest.raises(ValueError, match=r"(?i)expect"):
        edits.from_json(text)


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

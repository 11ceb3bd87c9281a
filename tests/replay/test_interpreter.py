"""A replay gives what the program computed, and a hook sees and may change each op."""

import mlx.core as mx
import pytest
from replay.replaying import recorded

from mlxnan.graph.ops import display_name
from mlxnan.graph.walk import walk
from mlxnan.replay.interpreter import CannotReplay, replay

X = mx.array([1.0, 2.0])


def square(x):
    return (x * x).sum()


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("transform", [lambda f: f, mx.grad, mx.vmap, mx.checkpoint])
def test_a_replay_equals_the_program_on_its_own_and_on_other_inputs(transform):
    def function(x):
        return transform(square)(x)

    graph, wanted = recorded(function, X)
    assert replay(graph, wanted)[0].tolist() == function(X).tolist()
    other = dict.fromkeys(graph.inputs, X + 3)
    assert replay(graph, wanted, inputs=other)[0].tolist() == function(X + 3).tolist()


def test_a_hook_sees_each_op_under_its_transform_and_its_change_is_differentiated():
    seen = []

    def hook(visit, call, run):
        seen.append([display_name(outer.node) for outer in visit.ancestry()])
        return [3 * y for y in run(call)] if seen[-1][0] == "multiply" else run(call)

    graph, wanted = recorded(lambda x: mx.grad(square)(x), X)
    assert replay(graph, wanted, hook)[0].tolist() == [6, 12]
    assert seen == [["grad"], ["multiply", "grad"], ["sum", "grad"]]


def test_a_rule_that_the_program_never_ran_is_not_made_up():
    def function(x):
        custom = mx.custom_function(lambda x: x * 2)
        custom.vjp(lambda primal, cotangent, output: cotangent * 5)
        return mx.grad(lambda x: custom(x).sum())(x)

    graph, wanted = recorded(function, X)
    assert replay(graph, wanted)[0].tolist() == [5, 5]
    for node in walk(graph.nodes):
        node.bodies = [body for body in node.bodies if body.role != "vjp"]
    with pytest.raises(CannotReplay, match="vjp"):
        replay(graph, wanted)

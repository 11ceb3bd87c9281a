"""Other keys for the same graph."""

import mlx.core as mx
import pytest

from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder
from mlxnan.replay.interpreter import replay
from mlxnan.replay.program import Program
from mlxnan.sampling.draws import draws, reseeded

KEY = mx.random.key(3)


def window_of(function):
    evaluations = []
    with recording(Recorder(evaluations.append)):
        mx.eval(function())
    return evaluations[-1]


def results(evaluation, graph):
    return [x.tolist() for x in replay(graph, [v.var for v in evaluation.values if v.is_result])]


@pytest.mark.parametrize(
    "function",
    [
        lambda: mx.random.normal((9,)),
        lambda: mx.random.uniform(0, 1, (9,), mx.float16, KEY),
        lambda: mx.random.permutation(mx.arange(40, dtype=mx.uint32), key=KEY),
        lambda: mx.random.uniform(key=KEY, shape=(9,), low=mx.array(0, mx.uint32)),
        lambda: mx.vmap(lambda k: mx.random.gumbel((4,), key=k))(mx.random.split(KEY, 3)),
        lambda: mx.grad(lambda x: (x * mx.random.normal((9,))).sum())(mx.ones(9)),
    ],
)
def test_each_seed_gives_its_own_noise(function):
    evaluation = window_of(function)
    assert len(draws(evaluation.graph)) == 1
    old = results(evaluation, evaluation.graph)
    first, again, second = (results(evaluation, reseeded(evaluation.graph, s)) for s in (0, 0, 1))
    assert first == again and old != first != second != old
    assert results(evaluation, evaluation.graph) == old


def test_draws_that_shared_a_key_still_do():
    evaluation = window_of(lambda: [mx.random.normal((9,), key=KEY) for _ in range(2)])
    first, second = results(evaluation, reseeded(evaluation.graph, 5))
    assert first == second != results(evaluation, evaluation.graph)[0]


def test_a_key_frozen_in_a_trace_changes_in_the_trace_too():
    evaluation = window_of(lambda: mx.compile(lambda x: mx.random.permutation(x))(mx.arange(30)))
    graph = reseeded(evaluation.graph, 1)
    (call,) = (node for node in graph.nodes if node.trace)
    assert call.bodies == [call.trace.body]
    from_trace = Program.of(call.trace, [mx.arange(30)]).eager()[0].tolist()
    assert [from_trace] == results(evaluation, graph) != results(evaluation, evaluation.graph)

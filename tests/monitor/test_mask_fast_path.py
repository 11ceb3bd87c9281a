"""A loop that writes -inf near the end of each evaluation is not replayed whole each time."""

import mlx.core as mx
import pytest
from support import source_of

import mlxnan
from mlxnan.replay.tapped_run import TappedRun

BANNED = [True, False, False]


def logits(scale=1.0):
    x = mx.array([1.0, -2.0, 3.0], mx.float16) * scale
    for _ in range(150):
        x = -x
    return x


def filtered(x, more_ops=0):
    x = mx.where(mx.array(BANNED), -mx.inf, x)
    for _ in range(more_ops):
        x = x + 1
    return x


@pytest.mark.parametrize("more_ops", [0, 40])
def test_later_evaluations_replay_only_their_end(more_ops, monkeypatch):
    sizes, real = [], TappedRun.__init__

    def counted(self, graph, *rest, **more):
        sizes.append(len(graph.nodes))
        real(self, graph, *rest, **more)

    monkeypatch.setattr(TappedRun, "__init__", counted)
    with mlxnan.watch():
        for _ in range(8):
            mx.eval(filtered(logits(), more_ops))
    assert sizes[0] > 150
    assert max(sizes[-4:]) <= 64


def test_logits_that_only_a_compiled_draw_has_read_are_not_replayed(monkeypatch):
    monkeypatch.setattr(TappedRun, "__init__", None)  # a replay would warn that it failed
    with mlxnan.watch(strict=True):
        draw = mx.compile(lambda x: mx.random.categorical(x), mx.random.state, mx.random.state)
        tokens = [draw(filtered(logits())).item() for _ in range(3)]
    assert 0 not in tokens


def alarm_after_healthy_steps(last_step):
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        for _ in range(3):
            mx.eval(result := filtered(logits()))
        mx.eval(last_step(result))
    return caught.value.report


def test_an_overflow_before_the_end_is_still_found():
    report = alarm_after_healthy_steps(lambda _: filtered(-mx.abs(logits(3e4))))
    assert source_of(report.origin).endswith("* scale")


def test_an_overflow_in_the_end_is_still_found():
    report = alarm_after_healthy_steps(lambda _: filtered(mx.abs(logits()) * -3e4))
    assert (report.origin.op, report.origin.value) == ("multiply", "-inf")


def test_the_mask_is_still_known_when_it_becomes_nan():
    report = alarm_after_healthy_steps(lambda result: result * 0)
    assert source_of(report.written).startswith("x = mx.where")

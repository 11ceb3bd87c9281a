"""What a trace froze: the line, the argument to add, and the verdict."""

import copy
import random

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from support import source_of

import mlxnan
from mlxnan.record import traces


@pytest.fixture(autouse=True)
def no_earlier_traces():
    traces.process_traces.clear()


def alarm(step, *args):
    with pytest.raises(mlxnan.NonFiniteError) as caught:
        step(*args)
    return caught.value.report


def only_hazard(report, kind):
    assert [hazard.kind for hazard in report.hazards] == [kind]
    return report.hazards[0]


def test_a_python_value():
    config = {"floor": 0.0}
    step = mlxnan.compile(lambda x: mx.log(mx.full(2, config["floor"]) + x).sum())
    step(mx.ones(2))
    config["floor"] = 5.0
    report = alarm(step, -mx.ones(2) * 2)
    assert "config['floor'] (0, now 5)" in only_hazard(report, "frozen-value").advice
    assert report.compile_only is True and report.origin.op == "log"


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = mx.zeros(2)

    def __call__(self, x):
        return mx.sqrt(mx.stack([x, self.shift]).sum(axis=0))


@pytest.mark.parametrize(("shift", "compile_only"), [(9.0, True), (1.0, False)])
def test_a_captured_array_and_whether_it_is_to_blame(shift, compile_only):
    model = Shifted()
    step = mlxnan.compile(lambda x: model(x))
    step(mx.ones(2))
    model.shift = mx.full(2, shift)
    report = alarm(step, mx.full(2, -4.0))
    hazard = only_hazard(report, "stale-capture")
    assert "model.shift" in hazard.advice and "Add model.state to inputs" in hazard.advice
    assert "self.shift" in source_of(hazard)
    assert report.compile_only is compile_only


def test_a_shape_under_shapeless():
    step = mlxnan.compile(
        lambda x: mx.sqrt(mx.stack([mx.array(x.size), -x.sum()]).sum()), shapeless=True
    )
    step(mx.ones(2))
    report = alarm(step, mx.ones(5))
    assert "keeps 2" in only_hazard(report, "baked-shape").advice
    assert report.compile_only is True


def test_a_branch():
    flags = {"safe": False}
    step = mlxnan.compile(lambda x: mx.abs(x) if flags["safe"] else mx.log(x))
    step(mx.ones(2))
    flags["safe"] = True
    report = alarm(step, -mx.ones(2))
    assert only_hazard(report, "frozen-value") and report.compile_only is True


def test_a_random_key_even_when_its_calls_were_evaluated_long_before():
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        mx.random.seed(0)
        draw, seen = mx.compile(lambda: mx.random.randint(0, 8)), mx.zeros(8)
        for _ in range(50):
            seen[draw().item()] += 1
        mx.eval(seen / seen)
    hazard = only_hazard(caught.value.report, "frozen-key")
    assert "mx.random.state" in hazard.advice and "mx.random.randint" in source_of(hazard)


def test_a_captured_random_state_is_no_hazard():
    state = [mx.random.state]
    step = mlxnan.compile(lambda x: (mx.log(x), mx.random.randint(0, 9)), state, state)
    step(mx.ones(2))
    report = alarm(step, -mx.ones(2))
    assert (report.hazards, report.compile_only) == ((), False)
    assert "with and without" in str(report)


def test_tracing_again_leaves_no_mark_on_the_program(capsys):
    class Tally:
        count = 0

    runs, tally, total, module = [], Tally(), mx.array(0), nn.Module()
    number, rng = 0, np.random.default_rng(0)

    def function(x):
        nonlocal number, total
        number += 1
        total += 1
        tally.count += 1
        module.last = mx.zeros(number)
        runs.append(mx.random.randint(0, 9))
        print("traced")
        rng.random(), np.random.rand(), random.random()
        return mx.log(x)

    def state():
        return (
            number,
            total.item(),
            tally.count,
            module.last.size,
            len(runs),
            mx.random.state[0].tolist(),
        )

    step = mlxnan.compile(function)
    step(mx.ones(2))
    before, streams = state(), copy.deepcopy((rng, np.random.get_state()[2], random.getstate()))
    assert alarm(step, -mx.ones(2)).compile_only is False
    assert state() == before
    assert (np.random.get_state()[2], random.getstate()) == streams[1:]
    assert rng.random() == streams[0].random()
    assert capsys.readouterr().out == "traced\n"


def test_a_compiled_call_on_constants_inside_a_gradient():
    config = {"floor": 0.0}
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        level = mx.compile(lambda x: mx.log(mx.stack([x, mx.array(config["floor"])]).sum()))
        mx.eval(level(mx.array(1.0)))
        config["floor"] = 5.0
        mx.eval(mx.grad(lambda w: w * level(mx.array(-2.0)))(mx.array(1.0)))
    assert only_hazard(caught.value.report, "frozen-value") and caught.value.report.compile_only


def test_a_function_that_no_longer_runs_gets_a_note_and_no_verdict():
    config = {"shift": 1}
    step = mlxnan.compile(lambda x: mx.log(x)[config["shift"]])
    step(mx.ones(2))
    config.clear()
    report = alarm(step, -mx.ones(2))
    assert report.compile_only is None and "KeyError" in report.notes[0]


def test_a_stale_capture_that_did_its_harm_over_earlier_evaluations():
    config = {"cost": mx.array(1.0)}
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        spend, left = mx.compile(lambda x: x - config["cost"]), mx.array(3.0)
        for _ in range(5):
            mx.eval(left := spend(left))
            config["cost"] = mx.array(0.1)
        mx.eval(mx.sqrt(left))
    assert only_hazard(caught.value.report, "stale-capture") and caught.value.report.compile_only


@pytest.mark.parametrize(("momentum", "kinds"), [(0.0, []), (0.9, ["stale-capture"])])
def test_an_optimizer_that_is_not_captured_is_a_hazard_only_if_its_state_counts(momentum, kinds):
    model, optimizer = nn.Linear(2, 1, bias=False), optim.SGD(0.1, momentum)

    def step(x):
        loss, gradients = nn.value_and_grad(model, lambda: model(mx.log(x)).sum())()
        optimizer.update(model, gradients)
        return loss

    step = mlxnan.compile(step, inputs=model.state, outputs=model.state)
    step(mx.ones(2))
    report = alarm(step, -mx.ones(2))
    assert [hazard.kind for hazard in report.hazards] == kinds
    assert report.compile_only is False

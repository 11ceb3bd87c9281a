"""How often mlxnan waits for the GPU, as the simulator counts it."""

import os

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from gpu.simulator import counts_of
from support import alarm

import mlxnan
from mlxnan import checks
from mlxnan.checks import paths, pieces

pytestmark = pytest.mark.skipif(not os.environ.get("SIMULATED_GPU"), reason="needs `pytest --gpu`")
X = mx.array([[1.0, 2.0, 3.0, 4.0]] * 2)
FAULTS = {
    "forward": lambda x: mx.log(x - 99),
    "overflow": lambda x: x * mx.exp(x * x + 99) * 0,
    "backward": lambda x: mx.sqrt(x - x),
}


def training(depth, fault):
    mx.random.seed(0)
    layers = [nn.Linear(4, 4) for _ in range(depth)]
    model, optimizer = nn.Sequential(layers[0], fault, *layers[1:]), optim.Adam(1e-3)
    optimizer.init(model.trainable_parameters())
    mx.eval(X, state := [model.state, optimizer.state])

    @mlxnan.compile(inputs=state, outputs=state)
    def step(x):
        loss, grads = nn.value_and_grad(model, lambda: model(x).square().mean())()
        optimizer.update(model, grads)
        return loss

    return step


def test_the_simulator_counts_an_evaluation_only_if_it_has_work_for_the_gpu():
    y = mx.exp(mx.sin(x := mx.array([1.0])))
    assert counts_of(lambda: mx.eval(y)) == (2, 0, 1)
    assert counts_of(lambda: mx.eval(y, mx.exp(x, stream=mx.cpu))) == (0, 0, 0)


def test_many_large_arrays_are_scanned_with_one_wait():
    mx.eval(arrays := [mx.ones(paths.SMALL + 1) for _ in range(3)])
    checks.nonfinite(arrays), checks.statistics(arrays[0])  # the kernels' self-checks
    assert counts_of(lambda: checks.nonfinite(arrays))[1:] == (1, 1)
    assert counts_of(lambda: checks.statistics_of_each(arrays))[1:] == (3, 1)


def test_a_healthy_call_with_a_small_state_waits_once(uncompiled):
    step = training(4, mx.tanh)
    step(X)
    assert [counts_of(lambda: step(X)).waits for _ in range(5)] == [1] * 5


@pytest.mark.parametrize("has_metal", [True, False])
def test_so_does_one_with_a_large_state_and_a_bad_one_is_found(has_metal, monkeypatch):
    monkeypatch.setattr(mx.metal, "is_available", lambda: has_metal)
    state = [mx.zeros((600, 600)), mx.zeros(3, mx.float16)]

    @mlxnan.compile(inputs=state, outputs=state)
    def step(x):
        state[:] = state[0] + 1, mx.log(x).T

    good = mx.ones(3, mx.float16)
    step(good), step(good)
    # The history also measures the state, after some of the first calls.
    assert sorted(counts_of(lambda: step(good)).waits for _ in range(5))[:3] == [1] * 3
    assert alarm(step, -good).origin.op == "log" and state[0][0, 0] == 7


@pytest.mark.parametrize("fault", FAULTS)
def test_the_waits_of_a_diagnosis_do_not_grow_with_depth(fault, uncompiled, monkeypatch):
    monkeypatch.setattr(pieces, "piece_bytes", lambda: 1 << 30)
    monkeypatch.setattr(paths, "SMALL", 0)  # as if every array were large enough for a kernel

    def waits(depth):
        step = training(depth, FAULTS[fault])
        return counts_of(lambda: alarm(step, X)).waits

    waits(2)  # the kernels' self-checks
    assert waits(3) == waits(8)

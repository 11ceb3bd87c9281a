"""The record holds one evaluation at a time, and none of its intermediates."""

import gc

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

from mlxnan.graph.nodes import Node
from mlxnan.record.lazy import LiveValue
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder


def record_size():
    gc.collect()
    return sum(type(item) in (Node, LiveValue) for item in gc.get_objects())


def training(compiled):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5))
    optimizer = optim.Adam(0.01)
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state, mx.random.state]

    def step():
        loss, grads = nn.value_and_grad(model, lambda: model(mx.ones(2)).sum())()
        optimizer.update(model, grads)
        return loss

    # Adam never reads its counter, so MLX's own graph would grow if nothing evaluated it.
    counter = optimizer.state
    return mx.compile(step, state, state) if compiled else step, state, counter


READS = {
    "eval": lambda loss, state, counter: mx.eval(loss, state),
    "item": lambda loss, state, counter: (loss.item(), counter["step"].item()),
    "async_eval": lambda loss, state, counter: mx.async_eval(loss, state),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_record_does_not_grow(read, compiled, unfused):
    sizes = []
    with recording(Recorder(lambda evaluation: None)):
        step, *state = training(compiled)
        for _ in range(2):
            for _ in range(25):
                read(step(), *state)
            sizes.append(record_size())
    assert 0 < sizes[1] <= sizes[0]


def test_record_does_not_grow_when_only_the_loss_is_read():
    sizes, weight = [], mx.ones(2)
    with recording(Recorder(lambda evaluation: None)):
        for _ in range(2):
            for _ in range(25):
                loss, grad = mx.value_and_grad(lambda w: w @ mx.random.normal((2,)))(weight)
                weight -= 0.1 * grad
                loss.item()
            sizes.append(record_size())
    assert 0 < sizes[1] <= sizes[0]


def test_record_does_not_grow_with_a_counter_that_is_never_read(unfused):
    sizes = []
    with recording(Recorder(lambda evaluation: None)):
        step, state, optimizer_state = training(compiled=False)
        for _ in range(2):
            for _ in range(64):
                mx.eval(step(), state[0])
            sizes.append(record_size())
        assert optimizer_state["step"].item() == 128
    assert 0 < sizes[1] <= sizes[0]


def peak_of_a_chain(x):
    for _ in range(20):
        x = mx.abs(x)  # which works in place, unless something else holds its operand
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(x)
    return mx.get_peak_memory() - before


def test_intermediates_are_freed_during_an_evaluation():
    mx.eval(x := mx.zeros(1 << 20))
    with recording(Recorder(lambda evaluation: None)):
        peak = peak_of_a_chain(x)
    assert x.nbytes <= peak < 2 * x.nbytes

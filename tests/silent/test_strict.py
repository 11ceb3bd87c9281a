"""`mlxnan.compile(strict=True)` stops a call that would leave no NaN behind."""

from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from support import bits

import mlxnan
from mlxnan.monitor.skip_log import MOST_IN_A_ROW

# Far enough to crash the process, should MLX ever run it.
GOOD, STRAY = mx.array([0, 2]), mx.array([0, 2_000_000_000])
MODES = [{}, {"every": 4}, {"keep_inputs": False}]


def training(compile, **options):
    mx.random.seed(0)
    model, optimizer = nn.Linear(2, 3), optim.SGD(0.1)
    state = [model.state, optimizer.state, mx.random.state]

    def loss_fn(labels):
        return nn.losses.cross_entropy(model(mx.random.uniform(shape=(2, 2))), labels).sum()

    def step(labels):
        loss, grads = nn.value_and_grad(model, loss_fn)(labels)
        optimizer.update(model, grads)
        return loss

    return compile(step, state, state, **options), state


@pytest.mark.parametrize("options", MODES)
def test_a_label_out_of_range_raises_before_the_call_runs(options):
    step, state = training(mlxnan.compile, strict=True, **options)
    step(GOOD)
    before = bits(state)
    with pytest.raises(mlxnan.NonFiniteError) as caught:
        step(STRAY)
    report = caught.value.report
    assert (report.origin.kind, report.when) == ("index", "call 2 of step()")
    assert bits(state) == before


@pytest.mark.parametrize("options", MODES)
def test_a_swallowed_nan_is_an_alarm_only_if_strict(options):
    def best(x):
        return mx.argmax(mx.sqrt(x))

    bad = mx.array([1.0, -1.0])
    mlxnan.compile(best, **options)(bad)
    with pytest.raises(mlxnan.NonFiniteError, match="swallowed by argmax") as caught:
        mlxnan.compile(best, strict=True, **options)(bad)
    assert caught.value.report.origin.op == "sqrt"


@pytest.mark.parametrize("strict", ["guard", "guard under watch", "watch"])
def test_a_label_out_of_range_is_skipped_before_the_call_runs(strict):
    batches = [STRAY, GOOD, STRAY, GOOD]
    step, state = training(mx.compile)
    for labels in batches:
        mx.eval(step(labels) if labels is GOOD else mx.random.uniform(), state)
    expected = bits(state)

    step, state = training(mlxnan.compile, on_nan="skip", strict=strict != "watch")
    block = mlxnan.watch(strict=strict == "watch") if "watch" in strict else nullcontext()
    with pytest.warns(RuntimeWarning, match="was skipped") as caught, block:
        losses = [step(labels).item() for labels in batches]
    assert len(caught) == 1 and bits(state) == expected
    assert [loss != loss for loss in losses] == [True, False, True, False]


def test_skips_in_a_row_count_whether_or_not_the_call_ran():
    step = mlxnan.compile(lambda x, i: mx.sqrt(x)[i], on_nan="skip", strict=True)
    calls = [(mx.ones(3), STRAY), (-mx.ones(3), GOOD)] * MOST_IN_A_ROW
    with pytest.warns(RuntimeWarning):
        for call in calls[: MOST_IN_A_ROW - 1]:
            step(*call)
    with pytest.raises(mlxnan.NonFiniteError, match="calls in a row"):
        step(*calls[0])

"""A diagnosis that keeps no array finds what one that keeps them all does."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from support import alarm, explain

import mlxnan
from mlxnan.checks import compact, pieces
from mlxnan.replay import limits, tapped_run

X = mx.arange(24.0).reshape(4, 6) / 8


def decoy_then_overflow(x):
    big = mx.exp(mx.where(x > 1, mx.sqrt(x - 1), x).astype(mx.float16) * 9)
    return big / (big + 1)


def masked_row(x):
    return mx.softmax(mx.where(x > 1, x, -mx.inf), axis=-1) @ x.T


def overflow_hidden_by_a_norm(x):
    x = (x * 200).astype(mx.float16)
    zeros = x / mx.sqrt((x * x).sum(-1, keepdims=True))
    return zeros / zeros.max(-1, keepdims=True)


def pole_in_a_checkpoint(x):
    return mx.value_and_grad(lambda x: mx.checkpoint(lambda y: mx.sqrt(y * y))(x).sum())(x)


def cancellation_under_vmap(x):
    return mx.vmap(lambda y: mx.sqrt((y * y).mean() - y.mean() ** 2))(x / 999 + 300.3)


@pytest.mark.parametrize(
    "function",
    [
        decoy_then_overflow,
        masked_row,
        overflow_hidden_by_a_norm,
        pole_in_a_checkpoint,
        cancellation_under_vmap,
    ],
)
def test_the_report_is_the_same_if_nothing_is_kept(function, monkeypatch):
    reports = []
    for _ in range(2):
        reports.append(explain(function, X).to_dict())
        monkeypatch.setattr(limits, "bytes_to_keep", lambda: 0)
        monkeypatch.setattr(tapped_run, "_TINY", 0)
        monkeypatch.setattr(pieces, "piece_bytes", lambda: 100)
        monkeypatch.setattr(compact, "SMALL", 1)
        monkeypatch.setattr("mlxnan.checks.masks.SMALL", 1)
    assert reports[0]["origin"] is not None
    assert reports[0] == reports[1]


@pytest.mark.parametrize("on_nan", ["raise", "skip", print])
@pytest.mark.filterwarnings("ignore")
def test_spoiled_state_is_freed_only_if_the_call_is_undone(on_nan, uncompiled, monkeypatch):
    model, optimizer = nn.Linear(6, 1024, bias=False), optim.SGD(0.1)
    state, weight, freed = [model.state, optimizer.state], model.weight, []
    monkeypatch.setattr("mlxnan.monitor.checked_call.free_all_nan", freed.extend)

    @mlxnan.compile(inputs=state, outputs=state, on_nan=on_nan)
    def step(x):
        optimizer.update(model, nn.value_and_grad(model, lambda: model(mx.log(x)).sum())()[1])

    alarm(step, -1 - X) if on_nan == "raise" else step(-1 - X)
    assert bool(freed) == (on_nan is not print) == mx.array_equal(model.weight, weight).item()

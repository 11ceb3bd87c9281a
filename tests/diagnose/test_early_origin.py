"""The line that names the origin: before the search has ended, once, and never wrongly."""

import mlx.core as mx
import pytest
from support import alarm

import mlxnan
from mlxnan.origin import search

X = mx.array([[1.0, 2.0], [0.0, 3.0]])


@pytest.fixture
def events(monkeypatch, uncompiled):
    """The op that each line names, and "search" when the search for the element begins."""
    found, locate = [], search.locate
    monkeypatch.setattr("mlxnan.monitor.policy.say", lambda line: found.append(line.split()[3]))
    monkeypatch.setattr(search, "locate", lambda *args: found.append("search") or locate(*args))
    return found


def trained(fault):
    def loss(weights, x):
        for n, weight in enumerate(weights):
            x = fault(x) if n == 4 else x * weight
        return (x * x).sum()

    def step(x):
        value, grads = mx.value_and_grad(loss)([mx.ones(2) for _ in range(8)], x)
        return value, [1 - 0.1 * grad / (grad * grad + 1) for grad in grads]

    return step


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (trained(lambda x: mx.log(x - 1.5)), "log"),
        (trained(lambda x: mx.sqrt(x * x)), "sqrt"),
        (lambda x: mx.sin(mx.exp(x * 99)), "exp"),
    ],
)
def test_the_first_birth_is_named_before_the_search(function, op, events):
    assert alarm(mlxnan.compile(function), X).origin.op == op
    assert events == [op, "search"]
    with pytest.raises(mlxnan.NonFiniteError), mlxnan.watch():
        mx.eval(function(X))
    assert events == [op, "search"] * 2


def test_after_a_decoy_the_line_waits_for_the_search(events):
    step = mlxnan.compile(lambda x: mx.log(mx.where(x > 9, mx.sqrt(-1 - x), x - 9)))
    assert alarm(step, X).origin.op == "log"
    assert events == ["search", "log"]


def test_an_earlier_fault_beside_the_loss_is_not_passed_over(events):
    def step(x):
        statistic = mx.sqrt(-1 - x)
        loss, weights = trained(lambda x: mx.log(x - 1.5))(x)
        return loss, weights, weights[0] + statistic * 0

    named = alarm(mlxnan.compile(step), X).origin.op
    assert [event for event in events if event != "search"] == [named]


def test_the_line_waits_if_a_gradient_fails_after_its_loss(events):
    both = mx.value_and_grad(lambda x: (mx.exp(y := x - mx.inf) * y).sum())
    step = mlxnan.compile(lambda x: both(x)[1])
    assert alarm(step, X).origin.op == "multiply"
    assert events == ["search", "multiply"]


def test_what_raises_no_alarm_is_not_named(events):
    def meant(x):
        with mlxnan.allow():
            return mx.log(-1 - x)

    assert mx.isnan(mlxnan.compile(meant)(X)).all()
    assert set(events) <= {"search"}


def test_an_origin_that_was_reported_is_not_named_again(events):
    step = mlxnan.compile(lambda x: mx.log(-1 - x), on_nan="warn")
    with pytest.warns(RuntimeWarning):
        step(X), step(X)
    assert events.count("log") == 1

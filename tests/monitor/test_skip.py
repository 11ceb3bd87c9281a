"""`on_nan="skip"` undoes a bad call, and the run goes on."""

import math
import warnings
from contextlib import nullcontext
from functools import partial

import mlx.core as mx
import pytest
from monitor.logarithm import BAD, GOOD, training
from support import bits

import mlxnan
from mlxnan import compat
from mlxnan.diagnose import explain
from mlxnan.monitor.skip_log import MOST_IN_A_ROW

skipping = partial(mlxnan.compile, on_nan="skip")


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize(
    ("calls", "poisoned"), [pytest.param(200, [137], marks=pytest.mark.slow), (6, [0, 1, 4])]
)
def test_a_skipped_call_leaves_only_its_random_draws_behind(calls, poisoned, watched):
    step, state = training(mx.compile)
    for i in range(calls):
        mx.eval(mx.random.uniform() if i in poisoned else step(GOOD), state)
    expected = bits(state)

    step, state = training(skipping)
    with pytest.warns(RuntimeWarning, match="was skipped") as caught:  # noqa: SIM117
        with mlxnan.watch() if watched else nullcontext():
            losses = [step(BAD if i in poisoned else GOOD).item() for i in range(calls)]
    assert len(caught) == 1 and f"call {poisoned[0] + 1} of step()" in str(caught[0].message)
    assert [i for i, loss in enumerate(losses) if loss != loss] == poisoned
    assert bits(state) == expected and mx.isfinite(state[0]["weight"]).all()


def test_each_origin_is_warned_of_once_and_followed_up_once(uncompiled, monkeypatch):
    asked = []
    monkeypatch.setitem(explain.STEPS, "counting", lambda _, report, __: asked.append(1) or report)
    state = [mx.zeros(2)]

    @skipping(inputs=state, outputs=state)
    def step(x, y):
        state[0] = state[0] + mx.sqrt(x) + mx.log(y)

    with pytest.warns(RuntimeWarning) as caught:
        for pair in [(BAD, GOOD), (GOOD, BAD), (GOOD, mx.ones(2))] * 3:
            step(*pair)
    assert [str(w.message).split()[2] for w in caught] == ["sqrt", "log"]
    assert (len(asked), state[0].tolist()) == (2, [3, 6])


def test_many_skips_in_a_row_raise_with_the_whole_report(monkeypatch):
    monkeypatch.setattr("mlxnan.monitor.skip_log.MOST_IN_A_ROW", 4)
    step, state = training(skipping)
    with pytest.warns(RuntimeWarning):
        for x in [BAD] * 3 + [GOOD] + [BAD] * 3:
            step(x)
    before = bits(state)
    with pytest.raises(mlxnan.NonFiniteError, match="calls in a row") as caught:
        step(BAD)
    assert caught.value.report.origin.op == "log" and caught.value.report.fixes
    assert bits(state) == before


def test_a_call_that_must_not_run_returns_nan_in_float64_too():
    table = mx.ones(2).astype(mx.float64, stream=mx.cpu)
    step = skipping(lambda table, ids: mx.take(table, ids, stream=mx.cpu))
    with pytest.warns(RuntimeWarning, match="out of range"):
        result = step(table, mx.array([2]))
    assert result.dtype == mx.float64 and math.isnan(result.item())


def test_a_mask_is_not_skipped(uncompiled):
    state = [mx.zeros(2)]
    skipping(lambda: state.append(mx.log(state.pop())), state, state)()
    assert state[0].tolist() == [-mx.inf] * 2


def test_state_that_is_passed_as_an_argument_cannot_be_put_back_and_does_not_pass_unnoticed():
    step, w = skipping(lambda w: mx.sqrt(w)), BAD
    with pytest.warns(RuntimeWarning, match="captures no state"):
        w = step(w)
    with pytest.raises(mlxnan.NonFiniteError, match="calls in a row"):
        for _ in range(MOST_IN_A_ROW):
            w = step(w)


def test_under_watch_a_total_that_takes_in_a_skipped_loss_is_an_alarm():
    step, _ = training(skipping)
    with pytest.raises(mlxnan.NonFiniteError) as caught, warnings.catch_warnings(), mlxnan.watch():
        warnings.simplefilter("ignore")
        mx.eval(step(GOOD) + step(BAD))
    assert caught.value.report.origin.op == "log"


def test_a_warning_that_is_an_error_leaves_the_state_whole():
    step, state = training(skipping)
    before = bits(state)
    with pytest.raises(RuntimeWarning), warnings.catch_warnings():
        warnings.simplefilter("error")
        step(BAD)
    assert bits(state) == before
    assert mx.isfinite(step(GOOD)) and bits(state) != before


def test_near_the_memory_limit_it_still_skips(monkeypatch):
    step, state = training(skipping)
    with monkeypatch.context() as patch:
        patch.setattr(compat, "memory_limit", lambda: 1)
        step(GOOD)
    with pytest.warns(RuntimeWarning, match="was skipped"):
        step(BAD)
    assert mx.isfinite(state[0]["weight"]).all()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: skipping(mx.sqrt, every=4), "every=4"),
        (lambda: skipping(mx.sqrt, keep_inputs=False), "keep_inputs=False"),
    ],
)
def test_where_no_call_can_be_undone_it_is_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()

"""Each row of the table in docs/reference/alarm-rules.md, and `watch`, `allow` and `explain`."""

import gc
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support import explain, source_of

import mlxnan


def x():
    return mx.array([-1.0, 0.0, 4.0])


def masked():
    return mx.where(x() > 0, x(), -mx.inf)


def meant(make):
    with mlxnan.allow():
        return make()


ALARMS = {
    "computed NaN": lambda: mx.sqrt(x()),
    "NaN constant in an op": lambda: x() * mx.nan,
    "overflow": lambda: mx.exp(x() * 100),
    "overflow in a cast": lambda: (x() * 1e5).astype(mx.float16),
    "overflow in the constructor": lambda: mx.array(1e5, mx.float16),
    "overflow of a total": lambda: mx.full(2, 2e38).sum(),
    "division by zero": lambda: 1 / x(),
    "overflow beside a mask": lambda: mx.where(x() > 0, mx.exp(x() * 100), -mx.inf),
    "written Inf in a loss": lambda: mx.value_and_grad(lambda w: (w + masked()).sum())(x())[0],
    "log of zero in a loss": lambda: mx.value_and_grad(lambda w: mx.log(w * w).sum())(x())[0],
    "Inf in a gradient": lambda: mx.grad(lambda w: (w * masked()).sum())(x()),
    "mask turned into NaN": lambda: masked() * 0,
    "complex NaN": lambda: mx.array([1j, 0]) / 0,
    "a fault beside a meant NaN": lambda: meant(lambda: mx.sqrt(x())).sum() + mx.log(x()).sum(),
    "a meant Inf turned into NaN": lambda: meant(lambda: 1 / x()) * 0,
    "a NaN that only passes through allow": lambda: (y := mx.sqrt(x()), meant(lambda: y + 1))[1],
}
SILENT = {
    "mask": masked,
    "mask, passed on": lambda: masked() * 2 - mx.logsumexp(masked()),
    "mask from numpy": lambda: x() + mx.array(np.array([0, -np.inf, 0])),
    "running best": lambda: mx.minimum(mx.full((3,), mx.inf), mx.array([1, mx.inf, 2])),
    "exclusive running maximum": lambda: mx.cummax(x(), inclusive=False),
    "log of zero": lambda: -mx.log(mx.abs(x())),
    "data": lambda: mx.array([mx.nan, mx.inf]),
    "data, moved": lambda: mx.stack([mx.array([mx.nan])] * 2).T.astype(mx.bfloat16)[0],
    "placeholder": lambda: mx.full((2,), mx.nan),
    "discarded by where": lambda: mx.where(x() > 0, mx.log(x()), 0),
    "discarded by a slice": lambda: mx.sqrt(x())[1:],
    "discarded by softmax": lambda: mx.softmax(masked()),
    "overflow that ends finite": lambda: 1 / mx.exp(mx.abs(x()) * 100),
    "never evaluated": lambda: (mx.sqrt(x()), x())[1],
    "meant NaN, passed on": lambda: meant(lambda: mx.sqrt(x())) + 1,
    "meant overflow": lambda: meant(lambda: 1 / x()) + 1,
    "Inf turned into a meant NaN": lambda: (y := mx.log(x() * x()), meant(lambda: y * 0))[1],
}


def reports_of(make):
    reports = []
    with mlxnan.watch(on_nan=reports.append):
        result = make()
        mx.eval(result)
        mx.eval(result[None])  # the verdict must survive into a later evaluation
    return reports


@pytest.mark.parametrize("case", ALARMS)
def test_alarm(case):
    first, later = reports_of(ALARMS[case])
    assert first.origin is not None
    assert later.origin == first.origin


@pytest.mark.parametrize("case", SILENT)
def test_no_alarm(case):
    assert reports_of(SILENT[case]) == []


def test_an_overflow_alarms_only_once_it_is_a_result():
    with mlxnan.watch():
        big = mx.exp(mx.abs(x()) * 100)
        mx.eval(1 / big)
        with pytest.raises(mlxnan.NonFiniteError) as caught:
            print(big)
    assert source_of(caught.value.report.origin) == "big = mx.exp(mx.abs(x()) * 100)"


def test_watch_warns_once_for_each_origin():
    with pytest.warns(RuntimeWarning) as caught, mlxnan.watch(on_nan="warn"):
        for _ in range(3):
            mx.eval(mx.sqrt(x()))
            mx.eval(mx.log(x()))
    assert [str(w.message).split()[2] for w in caught] == ["sqrt", "log"]


def test_the_innermost_watch_decides():
    inner, outer = [], []
    with mlxnan.watch(on_nan=outer.append):
        with mlxnan.watch(on_nan=inner.append):
            mx.async_eval(mx.sqrt(x()))
        mx.eval(mx.log(x()))
    assert [r.origin.op for r in inner + outer] == ["sqrt", "log"]


def test_async_results_are_checked_when_the_block_ends():
    with pytest.raises(mlxnan.NonFiniteError), mlxnan.watch():
        mx.async_eval(mx.sqrt(x()))


def test_numpy_raises_at_the_read():
    with mlxnan.watch():
        with pytest.raises(mlxnan.NonFiniteError):
            np.array(mx.sqrt(x()))
        assert np.array(x()).tolist() == [-1, 0, 4]


def test_an_alarm_spares_the_file_that_would_be_overwritten(tmp_path):
    path = str(tmp_path / "weights.safetensors")
    mx.save_safetensors(path, {"w": x()})
    with pytest.raises(mlxnan.NonFiniteError), mlxnan.watch():
        mx.save_safetensors(path, {"w": mx.sqrt(x())})
    assert mx.load(path)["w"].tolist() == [-1, 0, 4]


def test_a_function_compiled_before_watch_runs_again_only_after_an_alarm():
    runs, state = [], [mx.array(0.0)]

    def update(y):
        runs.append(1)
        state[0] = mx.sqrt(y).sum()

    step = mx.compile(update, state, state)
    step(mx.ones(3))
    with mlxnan.watch():
        step(mx.ones(3))
        assert (state[0].item(), len(runs)) == (3, 1)
        step(x())
        bad = state[0]
        with pytest.raises(mlxnan.NonFiniteError) as caught:
            mx.eval(state)
    assert source_of(caught.value.report.origin) == "state[0] = mx.sqrt(y).sum()"
    assert state[0] is bad


def test_explain_reports_without_raising_and_names_arguments():
    report = mlxnan.explain(lambda a, scale: a * scale, (x(),), {"scale": mx.array(mx.nan)})
    assert (report.found, report.origin.input) == (True, "scale")
    assert explain(mlxnan.compile(lambda y: mx.sqrt(y)), x()).origin.op == "sqrt"
    with pytest.raises(TypeError, match="tuple"):
        mlxnan.explain(mx.sqrt, x())


def test_explain_counts_captured_state_as_a_result():
    state = [mx.zeros(3)]
    step = mx.compile(lambda y: state.__setitem__(0, mx.sqrt(y)), state, state)
    assert explain(step, x()).origin.op == "sqrt"


def test_explain_of_a_healthy_call_notes_an_overflow_that_ends_finite():
    report = explain(lambda y: 1 / mx.exp(mx.abs(y) * 100), x())
    assert (report.found, report.origin) == (False, None)
    assert [note.split()[0] for note in report.notes] == ["exp"]
    assert explain(mx.tanh, x()).notes == ()


def test_a_mask_from_a_function_compiled_before_watch_runs_no_python():
    runs = []
    keep = mx.compile(lambda y: (runs.append(1), mx.full(3, -mx.inf))[1])
    keep(x())
    with mlxnan.watch():
        mx.eval(keep(x()))
    assert len(runs) == 1


def test_explain_checks_what_the_call_leaves_in_a_model_or_an_object():
    model = nn.Linear(3, 1)

    def update(y):
        model.bias = mx.sqrt(y)

    assert explain(update, x()).origin.op == "sqrt"
    assert explain(lambda y: SimpleNamespace(loss=mx.log(y)), x()).origin.op == "log"


def test_losses_that_are_kept_unevaluated_do_not_keep_the_weights_of_every_step(monkeypatch):
    monkeypatch.setattr("mlxnan.record.lazy.Unfinished.MOST_BYTES", 1 << 20)

    def loss_fn(w, y):
        return mx.square(w).sum() / y

    def run():
        gc.collect()  # so that no older array is freed during the count
        w, losses, before = mx.ones(100_000), [], mx.get_active_memory()
        for i in range(40):
            loss, grad = mx.value_and_grad(loss_fn)(w, mx.array(9.0))
            losses.append(mx.log(loss - 1e9) if i == 0 else loss)
            mx.eval(w := w - grad)
        return losses, mx.get_active_memory() - before

    plain = run()[1]
    with mlxnan.watch():
        losses, used = run()
        assert used - plain < 8 * 400_000
        with pytest.raises(mlxnan.NonFiniteError) as caught:
            mx.eval(losses)
    assert caught.value.report.origin.op == "log"

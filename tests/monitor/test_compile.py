"""`mlxnan.compile` is a drop-in for `mx.compile` that raises at the bad call."""

import pickle
import threading
import warnings
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest
from monitor.logarithm import BAD, GOOD, training
from support import alarm, bits, source_of

import mlxnan


def root(x):
    """Takes a root."""
    return mx.sqrt(x)


def test_raises_at_the_bad_call_and_goes_on_afterwards():
    step = mlxnan.compile(root)
    assert step(GOOD).tolist() == [1, 2]
    report = alarm(step, BAD)
    assert source_of(report.origin) == "return mx.sqrt(x)"
    assert report.when == "call 2 of root()"
    assert [frame.function for frame in report.origin.stack[-2:]] == ["alarm", "root"]
    assert step(GOOD).tolist() == [1, 2]


def test_the_error_is_a_floating_point_error_that_shows_and_pickles_its_report():
    with pytest.raises(FloatingPointError, match=r"sqrt\(-4\) is NaN") as caught:
        mlxnan.compile(root)(BAD)
    assert pickle.loads(pickle.dumps(caught.value)).report == caught.value.report


def test_decorator_forms_keep_the_name_and_do_not_bind_self():
    class Holder:
        plain = mlxnan.compile(root)
        with_options = mlxnan.compile(shapeless=True)(root)

    for step in (Holder().plain, Holder().with_options):
        assert (step.__name__, step.__doc__) == ("root", "Takes a root.")
        assert step(GOOD).tolist() == [1, 2]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"on_nan.*'ignore'"):
        mlxnan.compile(root, on_nan="ignore")
    with pytest.raises(TypeError, match=r"capture.*True"):
        mlxnan.compile(root, capture=True)
    with pytest.raises(TypeError, match="int"):
        mlxnan.compile(3)
    with pytest.raises(ValueError, match="trees of arrays"):
        mlxnan.compile(root)(object())


@pytest.mark.parametrize("shapeless", [False, True])
def test_trees_constants_and_traces_are_those_of_mx_compile(shapeless):
    def run(compile):
        traces = []

        def function(tree, scale, *, tag="a", self=None):
            traces.append((tree["x"][0].shape, scale, tag))
            return {"y": [tree["x"][0].sum(keepdims=True), scale], "tag": tag, "none": None}

        step = compile(function, shapeless=shapeless)
        calls = [(2, 1, "a"), (2, 1, "a"), (3, 1, "a"), (2, 0.5, "a"), (2, 1, "b")]
        outputs = [step({"x": (mx.ones(n),)}, s, tag=t, self=1) for n, s, t in calls]
        return repr(outputs), traces

    assert run(mlxnan.compile) == run(mx.compile)


def test_each_cached_trace_keeps_its_own_graph():
    @mlxnan.compile
    def either(x, use_log):
        if use_log:
            return mx.log(x)
        return mx.sqrt(x)

    either(GOOD, True), either(GOOD, False)
    assert alarm(either, BAD, True).origin.op == "log"
    assert alarm(either, BAD, False).origin.op == "sqrt"


def test_ids_that_passed_for_a_larger_table_are_checked_again():
    state = [mx.ones((100, 2))]
    step = mlxnan.compile(lambda ids: state[0][ids].sum(), inputs=state)
    step(mx.array([0, 90]))
    state[0] = mx.ones((10, 2))
    step(mx.array([0, 9]))
    assert alarm(step, mx.array([0, 10])).origin.kind == "index"


def test_a_shapeless_trace_is_diagnosed_at_another_shape():
    step = mlxnan.compile(root, shapeless=True)
    step(GOOD)
    assert alarm(step, mx.array([1.0, 1.0, -1.0])).origin.index == (2,)


def test_it_passes_through_inside_other_transforms():
    step = mlxnan.compile(root)
    assert mx.grad(lambda x: step(x).sum())(GOOD).tolist() == [0.5, 0.25]
    assert mx.isnan(mx.vmap(step)(BAD)).tolist() == [False, True]
    assert mx.isnan(mx.compile(lambda x: step(x))(BAD)).tolist() == [False, True]
    assert alarm(mlxnan.compile(lambda x: step(x)), BAD).origin.op == "sqrt"


def test_a_trace_made_inside_a_transform_serves_later_calls():
    step = mlxnan.compile(root)
    mx.grad(lambda x: (x + step(GOOD)).sum())(GOOD)
    assert alarm(step, BAD).origin.op == "sqrt"


def test_it_works_with_compile_disabled(uncompiled):
    step = mlxnan.compile(root)
    assert mx.vmap(step)(GOOD).tolist() == step(GOOD).tolist() == [1, 2]
    assert alarm(step, BAD).origin.op == "sqrt"


def test_it_works_in_another_thread():
    step, reports = mlxnan.compile(root), []
    step(GOOD)
    worker = threading.Thread(target=lambda: reports.append(alarm(step, mx.array([-1.0, 1.0]))))
    worker.start()
    worker.join()
    assert reports[0].origin.index == (0,)


@pytest.mark.parametrize("good_steps_before", [0, 2])
@pytest.mark.parametrize("watched", [False, True])
def test_after_an_alarm_training_goes_on_as_if_the_call_had_not_been(good_steps_before, watched):
    def train(compile, fail):
        step, state = training(compile)
        for i in range(4):
            if fail and i == good_steps_before:
                before = bits(state)
                with mlxnan.watch(on_nan="warn") if watched else warnings.catch_warnings():
                    assert alarm(step, BAD).origin.op == "log"
                assert bits(state) == before
            step(GOOD)
        return bits(state)

    assert train(mlxnan.compile, fail=True) == train(mx.compile, fail=False)


def test_warn_reports_each_origin_once_and_leaves_the_call_standing():
    step, state = training(partial(mlxnan.compile, on_nan="warn"))
    with pytest.warns(RuntimeWarning, match="NaN in log") as caught:
        losses = [step(x) for x in (GOOD, BAD, GOOD, BAD, GOOD)]
    assert len(caught) == 1  # later calls inherit the NaN in the weights, and know its origin
    assert mx.isnan(mx.stack(losses)).tolist() == [False, True, True, True, True]
    assert mx.isnan(state[0]["weight"]).any()


def test_a_function_gets_every_report_and_rolls_back_by_raising():
    reports, state = [], [mx.array(1.0)]

    def update(x):
        state[0] = mx.sqrt(x)

    step = mlxnan.compile(update, state, state, on_nan=reports.append)
    step(mx.array(-1.0)), step(mx.array(-1.0)), step(mx.array(4.0))
    assert [report.results[0].name for report in reports] == ["state.0", "state.0"]
    with pytest.raises(ZeroDivisionError):
        mlxnan.compile(update, state, state, on_nan=lambda report: 1 / 0)(mx.array(-1.0))
    assert state[0].item() == 2


def test_a_bad_argument_or_weight_is_named():
    report = alarm(mlxnan.compile(lambda batch: batch["x"].sum()), {"x": mx.array([1, mx.nan])})
    assert (report.origin.kind, report.origin.input) == ("input", "batch.x")

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model.layers[1].bias[1] = mx.nan
    for state in (model.state, None):
        origin = alarm(mlxnan.compile(model, inputs=state), GOOD).origin
        assert (origin.input, origin.module, origin.index) == ("layers.1.bias", "layers.1", (1,))


def test_an_inf_from_one_call_is_traced_when_another_makes_nan_of_it():
    log_p = mlxnan.compile(lambda p: mx.log(p))(mx.array([0.0, 1.0]))
    report = alarm(mlxnan.compile(lambda x: x * 0), log_p)
    assert (report.origin.op, report.nan.op) == ("log", "multiply")


def test_state_that_the_call_does_not_change_raises_no_alarm():
    state = {"placeholder": mx.array(mx.nan), "mask": mx.array(-mx.inf)}
    assert mlxnan.compile(root, state, state)(GOOD).tolist() == [1, 2]


def test_allow_works_around_the_call_and_inside_it():
    step = mlxnan.compile(root)
    with mlxnan.allow():
        assert mx.isnan(step(BAD)).any()
    assert alarm(step, BAD).origin.op == "sqrt"

    def meant(x):
        with mlxnan.allow():
            return mx.sqrt(x)

    assert mx.isnan(mlxnan.compile(meant)(BAD)).any()


def test_functions_that_were_transformed_earlier_are_seen_into():
    @mx.custom_function
    def double(x):
        return x + x

    @double.vjp
    def rule(x, cotangent, output):
        return mx.log(x)

    gradient = mx.grad(lambda y, x: double(x).sum(), argnums=1)
    report = alarm(mlxnan.compile(lambda x: gradient(x, x)), BAD)
    assert (source_of(report.origin), report.origin.phase) == ("return mx.log(x)", "backward")
    assert not report.unseen


def test_a_failed_diagnosis_still_raises_and_rolls_back(monkeypatch):
    monkeypatch.setattr("mlxnan.failures._warned", set())
    monkeypatch.setattr("mlxnan.origin.search.find", lambda *args: 1 / 0)
    step, state = training(mlxnan.compile)
    step(GOOD)
    before = bits(state)
    with pytest.warns(RuntimeWarning, match="mlxnan: diagnosis failed"):
        report = alarm(step, BAD)
    assert report.found and report.origin is None
    assert bits(state) == before


def test_of_several_calls_evaluated_together_the_first_bad_one_is_named():
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        step, x = mx.compile(lambda x: mx.log(x)), mx.array(2.0)
        mx.eval(step(step(step(step(x)))))
    assert caught.value.report.when == "call 3 of <lambda>()"


def test_ctrl_c_during_the_diagnosis_rolls_back_too(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("mlxnan.origin.search.find", interrupt)
    step, state = training(mlxnan.compile)
    step(GOOD)
    before = bits(state)
    with pytest.raises(KeyboardInterrupt):
        step(BAD)
    assert bits(state) == before


def test_what_is_known_of_an_output_ends_when_it_is_updated_in_place():
    y = mlxnan.compile(root, on_nan=lambda report: None)(BAD)
    y[1] = -mx.inf
    assert mlxnan.compile(lambda x: mx.abs(x))(y).tolist() == [1, mx.inf]


def test_guards_of_one_function_share_its_traces_and_warn_at_the_callers_line():
    traces = []

    def function(x):
        traces.append(1)
        return mx.sqrt(x)

    first, second = mlxnan.compile(function), mlxnan.compile(function, on_nan="warn")
    first(GOOD), second(GOOD)
    assert len(traces) == 1
    with pytest.warns(RuntimeWarning) as caught:
        second(BAD)
    assert caught[0].filename == __file__

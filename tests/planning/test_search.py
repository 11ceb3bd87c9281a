"""Plans found by replay, each then applied to a real model and compared with plain float32."""

import math

import mlx.core as mx
import mlx.nn as nn
import pytest
from planning.program import TOKENS, build, train

import mlxnan
from mlxnan.core.budget import Budget
from mlxnan.core.precision_plan import FLOAT32, MaskChange, Plan, path_of
from mlxnan.planning import file, search
from mlxnan.planning.survey import Survey
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder
from mlxnan.report import plan_code

pytestmark = pytest.mark.usefixtures("uncompiled")
OTHER_TOKENS = [[7, 7, 8, 30, 2, 11, 0], [1, 0, 0, 0, 0, 0, 0]]


def surveyed(work, seconds=math.inf):
    survey = Survey(seconds)
    with recording(Recorder(survey.see)):
        mx.eval(work())
    return survey


def plan_for(work, tolerance=0.01):
    return search.first_draft(surveyed(work), tolerance).plan()


def applied(model, plan, folder):
    (path := folder / "plan.json").write_text(file.as_text(plan))
    mlxnan.apply_plan(model, path)
    return model


def error(result, reference):
    return (mx.abs(result - reference).max() / mx.abs(reference).max()).item()


def kept(plan):
    return list(map(path_of, plan.names(FLOAT32)))


@pytest.mark.parametrize(
    ("faults", "wide_products"),
    [
        (["residual", "quantized"], 1),
        (["residual", "stepwise"], 1),
        (["scores"], 2),
        (["scores", "residual", "stepwise"], 3),
    ],
)
def test_a_plan_holds_on_other_inputs_with_the_fewest_products(tmp_path, faults, wide_products):
    net, other = build(*faults), mx.array(OTHER_TOKENS)
    assert mx.isnan(net(mx.array(TOKENS))).any()
    plan = plan_for(lambda: net(mx.array(TOKENS)))
    result = applied(net, plan, tmp_path)(other)
    assert result.dtype == mx.float16
    assert error(result, build(*faults, dtype=mx.float32)(other)) < 0.01
    figures = search.figures(surveyed(lambda: net(other)))
    assert (figures.wide_products, figures.products) == (wide_products, 25)

    # The printed code is the same change.
    exec("\n".join(plan_code.lines(plan)), {"mx": mx, "model": (by_hand := build(*faults))})
    assert mx.array_equal(by_hand(other), result)


def test_a_healthy_model_gets_an_empty_plan():
    net = build()
    assert plan_for(lambda: net(mx.array(TOKENS))) == Plan()


def test_scores_are_compared_where_only_their_argmax_is_read():
    net = build("residual")
    survey = surveyed(lambda: net(mx.array(TOKENS)).argmax(-1))
    assert not survey.worst.is_finite
    assert kept(search.first_draft(survey, 0.01).plan()) == ["layers.1.down"]


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = mx.array(factor, mx.float16)

    def __call__(self, x):
        return x * self.factor


def test_a_value_near_the_limit_is_widened_for_a_later_input(tmp_path):
    model, x = nn.Sequential(Scaled(30_000), Scaled(0.001)), mx.ones(4, mx.float16)
    assert mx.isfinite(model(x)).all() and mx.isinf(model(3 * x)).all()
    result = applied(model, plan_for(lambda: model(x)), tmp_path)(3 * x)
    assert result.dtype == mx.float16 and result.tolist() == pytest.approx([90] * 4, rel=0.01)


def test_a_line_that_overflows_in_one_layer_gets_more_room_in_the_others():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.other = [Scaled(6e4), Scaled(400), Scaled(3)], Scaled(400)

        def __call__(self, x):
            return [part(x) for part in (*self.layers, self.other)]

    model = Branches()
    assert kept(plan_for(lambda: model(mx.full(2, 2, mx.float16)))) == ["layers.0", "layers.1"]


class Normalize(nn.Module):
    def __call__(self, x):
        return x * mx.rsqrt((x * x).mean() + 1e-12)


def test_an_underflow_is_found_by_bisection(tmp_path):
    model = nn.Sequential(Scaled(1), Scaled(1e-4), Normalize(), Scaled(2))
    x = mx.array([1, -1], mx.float16)
    assert mx.isinf(model(x)).all()
    plan = plan_for(lambda: model(x))
    assert kept(plan) == ["layers.2"]
    assert applied(model, plan, tmp_path)(x).tolist() == pytest.approx([2, -2], rel=0.01)


def test_an_overflow_under_vmap_is_found_behind_data_and_weights_that_are_lazy(tmp_path):
    def work():
        return mx.vmap(model)((mx.ones((2, 2)) * 3).astype(mx.float16) + 1)

    model = nn.Sequential(Scaled(6e4), Scaled(1e-3), Scaled(1))
    model.layers[2].factor = mx.array(40_000.0).astype(mx.float16) / 40_000
    plan = plan_for(work)
    assert kept(plan) == ["layers.0"]
    applied(model, plan, tmp_path)
    assert work().dtype == mx.float16 and work()[0].tolist() == pytest.approx([240] * 2, rel=0.01)


def test_a_spent_budget_gives_a_larger_plan_that_works(tmp_path):
    model = nn.Sequential(Scaled(1), Scaled(1e-4), Normalize(), Scaled(2))
    x = mx.array([1, -1], mx.float16)
    survey = surveyed(lambda: model(x))
    with Budget(0).enforced():
        draft = search.first_draft(survey, 0.01)
    assert draft.is_cut_short and kept(draft.plan()) == ["layers.0"]  # and all that follows
    assert applied(model, draft.plan(), tmp_path)(x).tolist() == pytest.approx([2, -2], rel=0.01)


def test_a_cast_by_the_dtype_of_either_operand_is_widened(tmp_path):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.branch, self.last = Scaled(1), Scaled(50_000), Scaled(0.01)

        def __call__(self, x):
            x = self.first(x)
            total = x.astype(mx.float32) + self.branch(x).astype(mx.float32)
            return self.last(total.astype(x.dtype))

    model, x = Residual(), mx.full(2, 2, mx.float16)
    plan = plan_for(lambda: model(x))
    assert kept(plan) == ["branch"]
    assert applied(model, plan, tmp_path)(x).tolist() == pytest.approx([1000] * 2, rel=0.01)


def test_a_mask_of_minus_infinity_is_changed_only_where_it_makes_nan():
    net = build()
    plan = plan_for(lambda: net(mx.array([[1, 2], [0, 0]])))
    assert [(mask.function, mask.op, mask.old) for mask in plan.masks] == [
        ("hidden", "where", -math.inf)
    ]
    assert not plan.casts


def test_a_finite_mask_is_not_used_where_scores_would_pass_it(tmp_path):
    net, tokens = build("mask", "scores"), mx.array(TOKENS)
    plan = plan_for(lambda: net(tokens))
    assert not plan.masks
    exact = build("mask", "scores", dtype=mx.float32)(tokens)
    assert error(applied(net, plan, tmp_path)(tokens), exact) < 0.01


def test_a_run_with_a_finite_mask_is_compared_with_the_programs_own():
    def scores():
        return mx.softmax(mx.array([0, 15_000], mx.float16) + mx.array([0, 1], mx.float16) * -1e4)

    mask = MaskChange("test_search.py", "scores", "multiply", -1e9, -1e4)
    survey = Survey(math.inf, Plan(masks=frozenset([mask])))
    with recording(Recorder(survey.see)):
        mx.eval(scores())
    assert survey.worst.error == 1


def test_a_large_factor_is_no_mask():
    model, x = Scaled(3), mx.array([0.5, 1], mx.float16)
    plan = plan_for(lambda: model(x) * -1e5)
    assert not plan.masks and plan.casts


def test_adam_needs_only_its_state_in_float32_and_the_run_then_ends():
    net = build()
    survey = surveyed(lambda: train(net, steps=2)[0])
    assert survey.has_seen_enough
    assert search.first_draft(survey, 0.01).plan() == Plan(optimizer=True)


@pytest.mark.parametrize(("scales", "is_finite"), [((1e6, 1e5, 1, 1e6), True), ((1e6,), False)])
def test_gradients_may_overflow_only_where_a_loss_scaler_goes_on(scales, is_finite):
    model, x = Scaled(1), mx.ones(2, mx.float16)
    step = nn.value_and_grad(model, lambda scale: model(x).astype(mx.float32).sum() * scale)

    def work():
        for scale in scales:
            mx.eval(result := step(scale))
            mx.isfinite(result[1]["factor"]).item()

    survey = surveyed(work)
    assert survey.worst.is_finite == is_finite
    assert kept(search.first_draft(survey, 0.01).plan()) == ([] if is_finite else [""])


def test_a_run_that_a_plan_has_made_all_float32_is_still_measured(tmp_path):
    model, x = Scaled(6e4), mx.array([2], mx.float16)
    survey = Survey(math.inf, plan := plan_for(lambda: model(x)))
    applied(model, plan, tmp_path)
    with recording(Recorder(survey.see)):
        mx.eval(model(x))
    assert survey.measured == 1 and survey.worst.is_finite


def test_after_the_budget_a_late_nan_is_still_measured():
    model = Scaled(1000)
    survey = surveyed(lambda: [model(mx.array(x, mx.float16)).item() for x in (1, 2, 3, 99)], 0)
    assert (survey.measured, survey.skipped) == (2, 2)
    assert kept(search.first_draft(survey, 0.01).plan()) == [""]


def test_a_second_run_adds_what_only_it_could_show(tmp_path):
    class Stages(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Scaled(6e4), Scaled(6e4)

        def __call__(self, x):
            return self.second(x) if math.isfinite(self.first(x).item()) else x

    model, x = Stages(), mx.array(2, mx.float16)
    draft = search.first_draft(surveyed(lambda: model(x)), 0.01)
    assert kept(draft.plan()) == ["first"]
    applied(model, draft.plan(), tmp_path)
    assert kept(search.revised(draft, surveyed(lambda: model(x)), 0.01).plan()) == [
        "first",
        "second",
    ]


def test_bfloat16_is_tried_and_nan_in_float32_is_told_apart():
    model, x = Scaled(6e4), mx.array([2], mx.float16)
    assert search.error_in_bfloat16(surveyed(lambda: model(x))) < 0.01
    survey = surveyed(lambda: mx.log(-model(x / 100)))
    assert survey.is_nan_in_float32 and search.error_in_bfloat16(survey) is None
    assert search.first_draft(survey, 0.01).plan() == Plan()

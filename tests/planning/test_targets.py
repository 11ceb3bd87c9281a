"""Results that are integers or booleans, measured by the floats that they are made from."""

import math

import mlx.core as mx
import mlx.nn as nn
import pytest
from planning.test_search import Scaled, error, kept, surveyed

import mlxnan
from mlxnan.cli.planner import plan_capture
from mlxnan.planning import search

pytestmark = pytest.mark.usefixtures("uncompiled")
X = [0.3, 0.6, 0.9]
ENDS = {
    "pixels": lambda y: y.astype(mx.uint8),
    "rounded": lambda y: mx.clip(mx.round(y), 0, 7).astype(mx.int16)[None],
    "mask": lambda y: y > 0.55,
    "second operand": lambda y: mx.less(mx.array(0.55), y).sum(),
    "mask as floats": lambda y: mx.where(y > 0.55, 1.0, 0.0),
    "test": lambda y: mx.isfinite(y).all(),
    "compiled": lambda y: mx.compile(lambda y: y.astype(mx.uint8))(y),
}


class Shifted(nn.Module):
    """Loses precision by adding a number, and taking it away again."""

    def __init__(self, shift):
        super().__init__()
        self.shift = mx.array(shift, mx.float16)

    def __call__(self, x):
        return x + self.shift - self.shift


@pytest.mark.parametrize("end", ENDS)
def test_the_error_is_that_of_the_floats_before_the_cast_or_the_choice(end):
    x, model = mx.array(X, mx.float16), Shifted(300)
    survey = surveyed(lambda: ENDS[end](model(x)))
    assert survey.knows_its_error
    assert survey.worst.error == pytest.approx(error(model(x), x.astype(mx.float32)), rel=0.01)
    assert search.error_in_bfloat16(survey) == pytest.approx(1)  # all is rounded to 0
    assert kept(search.first_draft(survey, 0.01).plan()) == [""]

    healthy = Shifted(1)
    assert not search.first_draft(surveyed(lambda: ENDS[end](healthy(x))), 0.01).plan()


@pytest.mark.parametrize("end", ENDS)
def test_a_nan_that_the_result_hides_is_not_finite(end):
    model, x = nn.Sequential(Scaled(6e4), Scaled(0)), mx.array([2], mx.float16)
    assert not surveyed(lambda: ENDS[end](model(x))).worst.is_finite


def test_a_nan_that_the_program_masks_is_no_failure():
    def sum_and_count():
        logs = mx.log(mx.array([-1, 2], mx.float16))
        is_known = ~mx.isnan(logs)
        return mx.where(is_known, logs, 0).sum(), is_known.sum()

    assert surveyed(sum_and_count).worst.badness < 0.01


def test_the_loss_is_compared_where_only_gradients_are_read():
    x, model = mx.array([0.3], mx.float16), Shifted(300)
    survey = surveyed(lambda: mx.grad(lambda x: model(x).sum())(x))
    assert survey.worst.error == pytest.approx(0.05 / 0.3, rel=0.01)


def test_no_error_is_known_of_integers_that_were_made_under_vmap():
    x, model = mx.array(X, mx.float16), Shifted(300)

    def work():
        mx.eval(x * 2)
        return mx.vmap(lambda x: model(x).astype(mx.uint8))(x)

    assert not surveyed(work).knows_its_error


def test_a_capture_of_pixels_is_measured_with_the_weights_that_were_lazy(tmp_path):
    with pytest.raises(mlxnan.NonFiniteError), mlxnan.watch(capture=tmp_path):
        model = nn.Sequential(Scaled(6e4), Scaled(0))
        model.layers[0].factor = mx.full(3, 6e4).astype(mx.float16)
        mx.eval(model(mx.array([2, 3, 4], mx.float16)).astype(mx.uint8))
    outcome = plan_capture(*tmp_path.iterdir(), 0.01, math.inf)
    assert outcome.before.error is None and outcome.is_close
    assert outcome.before.bytes == 2 * (3 + 1)

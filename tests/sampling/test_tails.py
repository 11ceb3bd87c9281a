"""The tail audit: which draws are hazards, and how likely each is to fail."""

import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from sampling.auditing import audit, counted_rate, healthy_seed, line

import mlxnan
from mlxnan.replay.sandbox import OutOfTime
from mlxnan.sampling.quantiles import WORDS, quantile_keys

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("uncompiled")]
HALF = mx.float16
LOGITS = mx.array(np.random.default_rng(0).normal(size=(16, 8)), HALF)
MEANS = mx.array(np.random.default_rng(0).normal(size=200), HALF)
LENGTHS = mx.array([3] * 2 + [4] * 10 + [8] * 20)
KEY = mx.random.key(1)


def zero_chance():
    """Of a float16 uniform. Older MLX has 16 bits, and its zeros can simply be counted."""
    zeros = (mx.random.uniform(shape=(1 << 20,), dtype=HALF, key=KEY) == 0).sum().item()
    return 2.0**-16 if zeros > 3 else 2.0**-25


def gumbel_by_hand(shape, low=None):
    u = mx.random.uniform(shape=shape, dtype=HALF)
    return -mx.log(-mx.log(u if low is None else mx.clip(u, low, 1 - 1e-3)))


def forward(noise):
    return (mx.softmax(LOGITS + noise, axis=-1) * noise).sum()


def backward(noise):
    """The loss is finite whatever the noise. The temperature's gradient is 0 * inf."""
    return mx.grad(lambda t: mx.softmax(LOGITS + noise * t, axis=-1)[:, 0].sum())(mx.array(1, HALF))


def test_the_quantile_keys_have_both_ends_and_no_wide_gap():
    words = quantile_keys().words
    assert (words[0], words[-1]) == (0, WORDS - 1)
    for depths in (words + 1, (WORDS - words)[::-1]):
        assert (depths[1:] / depths[:-1])[depths[:-1] > 16].max() < 1.4


@pytest.mark.parametrize("step", [forward, backward])
def test_float16_gumbel_noise_by_hand(step):
    found = audit(lambda: step(gumbel_by_hand(LOGITS.shape)))
    (hazard,), (fix,) = found.hazards, found.fixes
    assert hazard.kind == "sampling-tail" and "mx.random.uniform" in line(hazard.frame)
    assert hazard.probability == pytest.approx(LOGITS.size * zero_chance(), rel=0.2)
    assert "float16 uniform gives 0" in hazard.advice
    assert ("gradient of" in hazard.advice) == (step is backward)
    assert fix.finite and fix.change.startswith("maximum(uniform, ")
    assert not audit(lambda: step(gumbel_by_hand(LOGITS.shape, low=1e-4))).hazards


def test_float32_has_one_word_in_all_that_gives_zero():
    (hazard,) = audit(lambda: mx.random.gumbel((3,)) * 0).hazards
    assert hazard.probability == pytest.approx(3 / WORDS, rel=0.05)
    assert "gives -inf." in hazard.advice


def test_only_the_vulnerable_elements_count():
    def step():
        return mx.log(mx.random.uniform(shape=(64, 32), dtype=HALF))[:5, :4] * 0

    (hazard,) = audit(step).hazards
    assert hazard.probability == pytest.approx(20 * zero_chance(), rel=0.4)


def both_tails():
    return mx.sinh(mx.random.normal((40,), HALF) * 3.5)


def uneven_elements():
    return mx.exp(MEANS + 2.8 * mx.random.normal((200,), HALF))


def array_parameters():
    return mx.exp(mx.random.uniform(MEANS - 9, MEANS + 9.3, (200,), HALF))


def near_zero():
    return 100 / mx.random.normal((20,), HALF)


def laplace():
    return mx.exp(mx.random.laplace((30,), HALF, scale=1.6))


def hidden_when_all_are_forced():
    return (mx.log(mx.softmax(2 * mx.random.gumbel((4, 8), HALF), axis=-1)) * 0).sum()


def whole_row_dropped():
    kept = nn.Dropout(0.3)(mx.ones((24, 6)))
    return kept / kept.sum(axis=-1, keepdims=True)


def ragged_rows_dropped_by_hand():
    kept = (mx.random.uniform(shape=(32, 8)) > 0.2) & (mx.arange(8) < LENGTHS[:, None])
    return 1 / kept.sum(axis=-1)


def rare_class():
    logits = mx.array([0.0, -7.0, 1.0, -mx.inf])
    return 1 / mx.array([1.0, 0.0, 1.0, 0.0])[mx.random.categorical(logits, num_samples=100)]


def highest_integer():
    return 1 / (mx.random.randint(0, 500, (10,)) - 499)


def inner_integer():
    return 1 / (mx.random.randint(0, 8) - 3)


def under_vmap():
    keys = mx.random.randint(0, 1 << 30, (6, 2), mx.uint32)
    one = mx.vmap(lambda key: mx.exp(3.5 * mx.random.normal((8,), HALF, key=key)))
    return one(keys)


@pytest.mark.parametrize(
    "step",
    [
        *(both_tails, uneven_elements, array_parameters, near_zero, laplace),
        *(hidden_when_all_are_forced, whole_row_dropped, ragged_rows_dropped_by_hand),
        *(rare_class, highest_integer, inner_integer, under_vmap),
    ],
)
def test_the_probability_is_within_twice_the_counted_rate(step):
    hazards = audit(step, seed=healthy_seed(step)).hazards
    hazard = next(h for h in hazards if "keys =" not in line(h.frame))
    rate = counted_rate(step, 2000)
    assert rate > 0.005 and rate / 2 < hazard.probability < rate * 2


def test_a_whole_row_of_dropout_is_as_rare_as_it_is():
    def step(width):
        kept = nn.Dropout(0.1)(mx.ones((50, width)))
        return kept / kept.sum(axis=-1, keepdims=True)

    found = audit(lambda: step(8))
    assert 0.5 < found.hazards[0].probability / (50 * 0.1**8) < 2
    assert "Dropout" in line(found.hazards[0].frame) and found.fixes[0].finite
    assert not audit(lambda: step(64)).hazards


@pytest.mark.parametrize("sigmas", [3, 5])
def test_a_mean_that_drifts(sigmas):
    found = audit(lambda: mx.sqrt(mx.random.normal((100,)).mean() + sigmas / 10))
    assert 0.5 < found.hazards[0].probability / (math.erfc(sigmas / math.sqrt(2)) / 2) < 2


def test_a_sum_of_squares_is_not_taken_for_one_rare_element():
    def step():
        return mx.square(mx.random.normal((64,), HALF) * 26).sum()

    (hazard,) = audit(step).hazards
    assert 0.5 < hazard.probability / counted_rate(step, 6000) < 2


def test_one_integer_among_a_thousand():
    (hazard,) = audit(lambda: 1 / (mx.random.randint(0, 1000, (3,)) - 500)).hazards
    assert hazard.probability == pytest.approx(0.003, rel=0.3) and "gives 500" in hazard.advice


def gumbel():
    return mx.random.gumbel(LOGITS.shape, HALF)


def allowed():
    with mlxnan.allow():
        return gumbel() * 0


@pytest.mark.parametrize(
    "step",
    [
        lambda: mx.argmax(LOGITS + gumbel(), axis=-1),
        lambda: mx.softmax(LOGITS + gumbel(), axis=-1),
        lambda: LOGITS + gumbel(),
        lambda: mx.square(mx.random.normal((4000,), HALF)).sum(),  # overflows if all are forced
        lambda: mx.random.truncated_normal(-2, 2, (9,), mx.bfloat16) * 0,
        lambda: 1 / mx.random.normal((50,)).std(),
        lambda: mx.arange(5.0)[mx.random.randint(0, 5, (3,))],
        lambda: mx.log(mx.array([1.0, 0.0]))[mx.random.categorical(mx.array([0, -mx.inf]))] * 0,
        allowed,
    ],
)
def test_safe_noise_gets_no_hazard(step):
    found = audit(step)
    assert not found.hazards and len(found.noise.audited) == 1


def test_a_nan_that_argmax_swallows_is_a_hazard():
    (hazard,) = audit(lambda: mx.argmax(LOGITS + gumbel() * 0, axis=-1)).hazards
    assert "argmax" in hazard.advice and "swallows" in hazard.advice


def test_an_index_out_of_range_is_a_hazard_and_is_never_read():
    (hazard,) = audit(lambda: mx.ones(9)[(mx.random.randint(0, 1000) // 999) << 30]).hazards
    assert "out of range" in hazard.advice
    assert hazard.probability == pytest.approx(1e-3, rel=0.3)


def test_draws_with_one_key_are_forced_alike():
    def noise():
        return mx.random.gumbel((8,), HALF, key=KEY)

    (hazard,) = audit(lambda: noise() * 0 + noise() * 0).hazards
    assert hazard.probability == pytest.approx(8 * zero_chance(), rel=0.2)


def test_a_draw_under_checkpoint_and_grad():
    def layer(x):
        return x * mx.log(mx.random.uniform(shape=x.shape, dtype=HALF, key=KEY))

    (hazard,) = audit(lambda: mx.grad(lambda x: mx.checkpoint(layer)(x).sum())(LOGITS)).hazards
    assert hazard.probability == pytest.approx(LOGITS.size * zero_chance(), rel=0.2)


def test_noise_that_was_evaluated_earlier():
    def program():
        noise = gumbel()
        mx.eval(noise)
        for temperature in (1.0, 0.5, 0.0):
            mx.eval(mx.softmax(LOGITS + noise * temperature, axis=-1))

    (hazard,) = audit(program).hazards
    assert "mx.random.gumbel" in line(hazard.frame)


def test_the_last_of_many_evaluations_is_audited_and_few_others():
    temperatures = iter([1.0] * 299 + [0.0])
    found = audit(lambda: mx.softmax(gumbel() * next(temperatures), axis=-1), calls=300)
    assert found.hazards and found.noise.audited[0].evaluations < 10


def test_what_cannot_be_forced_is_listed_and_rerun():
    def step():
        return 1 / (mx.random.permutation(6) - mx.arange(6))

    found = audit(step, seed=healthy_seed(step), complete=False)
    assert "only rerun" in found.noise.audited[0].problem
    assert found.hazards[0].probability == pytest.approx(1 - 1 / math.e, rel=0.2)


def test_no_budget_is_said_and_not_taken_for_safety():
    (draw,) = audit(lambda: gumbel() * 0, budget=0, complete=False).noise.audited
    assert draw.evaluations == 0 and "budget" in draw.problem


@pytest.mark.parametrize("as_array", [False, True])
def test_a_temperature_is_swept_to_where_the_step_fails(as_array):
    noisy = LOGITS + mx.random.gumbel(LOGITS.shape, HALF, key=KEY)
    temperature = mx.array(0.5, HALF) if as_array else 0.5

    def step():
        return mx.softmax((LOGITS + mx.random.gumbel((16, 8), HALF, key=KEY)) / temperature, -1)

    (schedule,) = audit(step).noise.schedules
    assert (schedule.value, schedule.op, schedule.needs_extreme) == (0.5, "divide", False)
    assert schedule.fails_at == pytest.approx(noisy.max().item() / 65520, rel=0.05)


def test_a_temperature_with_a_floor_is_safe():
    temperature = mx.array(0.5, HALF)
    found = audit(lambda: mx.softmax(gumbel() / mx.maximum(temperature, 0.1), axis=-1))
    assert not found.noise.schedules


def test_a_temperature_that_fails_only_with_an_extreme_draw():
    temperature = mx.array(0.5, HALF)
    found = audit(lambda: mx.softmax(LOGITS + gumbel() * temperature, axis=-1))
    (schedule,) = found.noise.schedules
    assert (schedule.fails_at, schedule.needs_extreme, found.hazards) == (0, True, ())


@pytest.mark.parametrize("step", [forward, backward])
def test_a_step_that_two_evaluations_share_counts_once(step):
    """With only the loss read, each evaluation also finishes the update of the step before."""
    weight = [mx.array(1, HALF)]

    def loss(weight):
        noise = gumbel()
        if step is forward:
            return forward(noise * weight) / 100
        return mx.softmax(LOGITS + noise * weight, axis=-1)[:, 0].sum()

    def train():
        value, gradient = mx.value_and_grad(loss)(weight[0])
        weight[0] = weight[0] - 1e-3 * gradient
        return value

    (hazard,) = audit(train, calls=3).hazards
    assert hazard.probability == pytest.approx(LOGITS.size * zero_chance(), rel=0.3)


def test_a_search_that_runs_out_of_time_says_what_it_saw(monkeypatch):
    def out_of_time(*arguments):
        raise OutOfTime

    monkeypatch.setattr("mlxnan.sampling.tails.per_call", out_of_time)
    (draw,) = audit(lambda: gumbel() * 0, complete=False).noise.audited
    assert "failed when forced" in draw.problem

"""What the report of a fault says about the draws behind it."""

import gc
import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from sampling.auditing import line
from support import explain

import mlxnan
from mlxnan.graph.nodes import Input
from mlxnan.record import traces as trace_log
from mlxnan.report.sections.noise import Reruns, once_in
from mlxnan.sampling.quantiles import quantile_keys

HALF = mx.float16


def key_of_a_zero():
    """With it, a float16 draw of two starts with a uniform of 0."""
    keys = mx.array(quantile_keys().keys[:1]), mx.random.split(mx.random.key(0), 1 << 19)
    for some in keys:  # older MLX takes 16 bits, which are soon found
        first = mx.vmap(lambda key: mx.random.uniform(shape=(2,), dtype=HALF, key=key)[0])(some)
        if first.min() == 0:
            return mx.array(some[first.argmin().item()].tolist(), mx.uint32)
    raise AssertionError("no key gives 0")


@pytest.fixture(scope="module")
def unlucky():
    return key_of_a_zero()


def test_a_draw_that_is_the_origin(unlucky):
    report = explain(lambda t: mx.random.gumbel((2,), HALF, key=unlucky) * t, mx.array(0, HALF))
    (draw,), (schedule,) = report.noise.draws, report.noise.schedules
    assert (draw.key, draw.index, draw.value) == (tuple(unlucky.tolist()), (0,), "-inf")
    assert (report.noise.reruns.verdict, report.noise.reruns.tried) == ("this key only", 100)
    assert (schedule.name, schedule.value, schedule.fails_at) == ("t", 0, 0)
    assert "This key only" in str(report)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))["noise"]
    assert data["draws"][0]["line"] == draw.frame.line and data["reruns"]["interval"][1] < 0.04


def test_a_finite_element_that_makes_a_later_op_fail():
    def noise():
        return mx.random.normal((30, 7), key=mx.random.key(2))

    largest = noise().max().item()
    report = explain(lambda: mx.random.uniform(shape=(7,)) + 1 / (noise() - largest))
    (draw,) = report.noise.draws  # the uniform one comes after the origin
    assert draw.index == np.unravel_index(noise().argmax().item(), (30, 7))
    assert float(draw.value) == pytest.approx(largest, rel=1e-5)


@pytest.mark.parametrize("seed", range(2))
def test_an_element_is_named_only_in_a_row_that_failed(seed):
    def margins():
        first, second = (mx.random.normal((40,), key=mx.random.key(2 * seed + i)) for i in (0, 1))
        return 2.2 - first - second

    failed = np.flatnonzero(np.array(margins()) < 0).tolist()
    draws = explain(lambda: mx.sqrt(margins())).noise.draws
    assert failed and {draw.index[0] for draw in draws if draw.index} <= set(failed)


def test_the_guilty_sample_of_a_vmap_has_its_own_key(unlucky):
    keys = mx.stack([mx.random.key(1), unlucky, mx.random.key(2)])
    report = explain(mx.vmap(lambda key: mx.random.gumbel((2,), HALF, key=key) * 0), keys)
    (draw,) = report.noise.draws
    assert (draw.key, draw.index) == (tuple(unlucky.tolist()), (1, 0))


def test_a_fault_that_some_keys_have():
    def step():
        return 1 / nn.Dropout(0.5)(mx.ones(2)).sum()

    reports = (mx.random.seed(seed) or explain(step) for seed in range(40))
    noise = next(report for report in reports if report.found).noise
    low, high = noise.reruns.interval
    assert noise.reruns.verdict == "some keys" and low < 0.25 < high
    assert noise.draws[0].value == "False" and "Dropout" in line(noise.draws[0].frame)


def test_a_temperature_that_fails_with_any_key():
    def step(temperature):
        return (mx.ones(99, HALF) + mx.random.uniform(4.99, 5, (99,), HALF)) / temperature

    noise = explain(step, mx.array(1e-5, HALF)).noise
    assert noise.reruns.verdict == "any key" and noise.draws[0].index is None
    assert noise.schedules[0].fails_at == pytest.approx(6 / 65520, rel=0.04)


def test_random_logits_are_no_noise():
    def step():
        return (mx.random.normal((9,), key=mx.random.key(0)) * 50).astype(HALF) / 1e-4

    assert not explain(step).noise.schedules


def test_a_fault_with_no_draw_behind_it_has_no_section():
    assert explain(lambda: (mx.random.normal((3,)), 1 / mx.zeros(3))).noise is None
    assert explain(lambda: nn.Linear(2, 2)(mx.ones(2)) / 0).noise is None
    assert explain(lambda x: x + mx.random.normal((2,)), mx.array([1, mx.nan])).noise is None


def test_noise_from_an_earlier_evaluation(unlucky):
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        noise = -mx.log(-mx.log(mx.random.uniform(shape=(2,), dtype=HALF, key=unlucky)))
        mx.eval(noise)
        mx.eval(noise * 0)
    (draw,) = caught.value.report.noise.draws
    assert (draw.key, draw.index, draw.value) == (tuple(unlucky.tolist()), (0,), "0")


def test_a_random_walk_keeps_no_chain_of_links():
    def linked():
        gc.collect()
        return sum(type(held) is Input and held.drawn_by is not None for held in gc.get_objects())

    before = linked()
    with mlxnan.watch():
        x = mx.zeros(3)
        for _ in range(50):
            mx.eval(x := x + mx.random.normal((3,)))
        assert 0 < linked() - before < 5


@pytest.mark.parametrize("captured", [False, True])
def test_a_compiled_function_that_repeats_its_noise(captured, monkeypatch):
    monkeypatch.setattr(trace_log, "process_traces", [])
    state = {"inputs": mx.random.state, "outputs": mx.random.state} if captured else {}
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        shuffle = mx.compile(lambda x: mx.random.permutation(x), **state)
        first, second = shuffle(mx.arange(30.0)), shuffle(mx.arange(30.0))
        mx.eval(mx.log(first - 100), second)
    report, repeats = caught.value.report, not captured
    assert (first.tolist() == second.tolist()) == repeats == report.noise.draws[0].repeats
    assert [hazard.kind for hazard in report.hazards] == ["frozen-key"] * repeats


def test_the_interval_is_wilsons():
    assert Reruns(0, 100).interval == pytest.approx((0, 0.037), abs=1e-3)
    assert Reruns(5, 10).interval == pytest.approx((0.2366, 0.7634), abs=1e-3)
    assert Reruns(20, 20).interval == pytest.approx((0.8389, 1), abs=1e-3)


@pytest.mark.parametrize(
    ("chance", "text"),
    [(0.7, "in about 70% of calls"), (1 / 2048, "once in 2,000 calls"), (2**-25, "34 million")],
)
def test_a_chance_in_words(chance, text):
    assert text in once_in(chance)

"""A guarded call writes a large cache in place, and can still be undone and diagnosed."""

import mlx.core as mx
import numpy as np
import pytest

import mlxnan

ROWS, WIDTH = 4096, 128


def by_slice_update(cache, row, at):
    return mx.slice_update(cache, row, at % ROWS, (0,))


def by_index(cache, row, at):
    cache[at] = row
    return cache


def by_slices(cache, row, at):
    cache[4:5] = row
    cache[3:5, :8] = row[:, :8] + 1
    return cache


def by_adding(cache, row, at):
    return cache.at[mx.concatenate([at, at])].add(row)


WRITES = pytest.mark.parametrize("write", [by_slice_update, by_index, by_slices, by_adding])


def decoder(write, compile, **options):
    state = {"cache": mx.random.normal((ROWS, WIDTH), key=mx.random.key(0)), "at": mx.array([0])}

    def step(x):
        state["cache"] = write(state["cache"], mx.sqrt(x), state["at"])
        state["at"] = state["at"] + 1
        return state["cache"][-1].sum()

    compiled = compile(step, inputs=state, outputs=state, **options)
    return state, lambda value: mx.eval(compiled(mx.full((1, WIDTH), value)), state)


def after(write, values, compile=mx.compile, **options):
    state, step = decoder(write, compile, **options)
    for value in values:
        step(value)
    return np.array(state["cache"])


@WRITES
def test_a_nan_that_only_the_cache_has_is_found_and_undone(write):
    state, step = decoder(write, mlxnan.compile)
    step(1.0), step(4.0)
    with pytest.raises(mlxnan.NonFiniteError) as caught:
        step(-1.0)
    assert caught.value.report.origin.op == "sqrt"
    assert np.array_equal(state["cache"], after(write, [1.0, 4.0]))
    step(9.0)
    assert np.array_equal(state["cache"], after(write, [1.0, 4.0, 9.0]))


def test_a_skipped_call_leaves_no_trace_in_the_cache():
    with pytest.warns(RuntimeWarning, match="NaN in sqrt"):
        cache = after(by_slices, [1.0, -1.0, 4.0], mlxnan.compile, on_nan="skip")
    assert np.array_equal(cache, after(by_slices, [1.0, 4.0]))


@WRITES
def test_the_cache_is_not_copied(write, no_collection):
    peaks = []
    for compile in mx.compile, mlxnan.compile:
        _, step = decoder(write, compile)
        step(1.0), step(1.0)
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        step(1.0)
        peaks.append(mx.get_peak_memory() - before)
    assert peaks[1] < peaks[0] + ROWS * WIDTH  # a quarter of the cache


def test_an_inf_that_an_earlier_call_wrote_keeps_its_origin():
    state = [mx.zeros((ROWS, WIDTH))]

    @mlxnan.compile(inputs=state, outputs=state)
    def step(at, x, weight):
        state[0][at] = mx.log(x)
        return mx.where(weight == 1, 0, state[0][0, 0] * weight)

    for at, x in enumerate([0.0, 1.0]):
        step(mx.array(at), mx.array(x), mx.array(1.0))
    with pytest.raises(mlxnan.NonFiniteError) as caught:
        step(mx.array(2), mx.array(1.0), mx.array(0.0))
    assert caught.value.report.origin.op == "log"

"""Odd graphs on which a question after the alarm once failed. A warning of ours fails a test."""

import mlx.core as mx
import pytest

import mlxnan


def test_kernels_are_mapped_where_the_trace_evaluates_a_shape():
    def step(x):
        rows = mx.arange(3) + 1
        return mx.log(-x) + mx.zeros((rows[0], 2))

    with pytest.raises(mlxnan.NonFiniteError) as alarm:
        mlxnan.compile(step)(mx.ones(2))
    assert alarm.value.report.to_dict()["figures"]["kernels"]


def test_earlier_noise_that_went_through_a_call_from_before_the_watch():
    doubled = mx.compile(lambda x: x * 2)
    mx.eval(doubled(constant := mx.ones(2)))

    def noisy(x):
        return x * mx.random.uniform(shape=(2,)) + doubled(constant)

    with pytest.raises(mlxnan.NonFiniteError) as alarm, mlxnan.watch():
        mx.eval(value := mx.jvp(noisy, [mx.ones(2)], [mx.ones(2)])[0][0])
        mx.eval(mx.log(-value))
    assert alarm.value.report.origin.op == "log"

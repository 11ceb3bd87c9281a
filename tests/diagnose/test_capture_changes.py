"""A capture that runs with changes."""

import mlx.core as mx
import pytest
from support import alarm

import mlxnan


@pytest.mark.usefixtures("uncompiled")
def test_a_view_reads_the_same_bits_in_another_dtype(tmp_path):
    def step(x):
        sign = x.view(mx.uint16) >> 15
        return x * x * (sign + 15360).view(mx.float16) / (1 - sign)

    guarded = mlxnan.compile(step, capture=tmp_path)
    capture = mlxnan.load(alarm(guarded, mx.array([1, 300], mx.float16)).capture)
    assert not capture.replay(dtype="float32", compile=False).found

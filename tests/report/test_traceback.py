"""The traceback of a `NonFiniteError` ends at the user's line."""

import sys
import traceback

import mlx.core as mx
import numpy as np
import pytest

import mlxnan
from mlxnan.core.source import is_own_frame

READS = {
    "item": lambda x: x.item(),
    "eval": lambda x: mx.eval(x),
    "numpy": lambda x: np.array(x),
    "repr": lambda x: repr(x),
}
MODES = [{}, {"strict": True}, {"keep_inputs": False}, {"every": 2}, {"on_nan": "skip"}]


def assert_ends_in(name, error):
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if sys.version_info < (3, 11):  # it keeps the frame that raises again
        assert is_own_frame(frames.pop())
    assert not any(map(is_own_frame, frames))
    assert frames[-1].f_code.co_name == name


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.filterwarnings("ignore:(?s).*NaN in log")
def test_a_guard(mode):
    step = mlxnan.compile(lambda x: mx.log(x), **mode)
    with pytest.raises(mlxnan.NonFiniteError) as caught:
        for _ in range(200):
            step(mx.array(-1.0))
    assert_ends_in("test_a_guard", caught.value)


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_under_watch(read):
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        read(mx.log(mx.array(-1.0)))
    assert_ends_in("<lambda>", caught.value)


def test_a_guard_under_watch():
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        mlxnan.compile(lambda x: mx.log(x))(mx.array(-1.0))
    assert_ends_in("test_a_guard_under_watch", caught.value)

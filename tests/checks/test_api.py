"""What callers rely on besides the answers."""

import math
import sys

import mlx.core as mx
import numpy as np
import pytest

from mlxnan.checks import Statistics, nonfinite, scan_path, self_check, statistics
from mlxnan.checks.blocks import blocks


def test_lazy_arrays_are_evaluated(path):
    assert nonfinite([mx.log(mx.arange(4.0)), mx.exp(mx.arange(4.0))]) == [True, False]
    assert statistics(mx.log(mx.arange(4.0) - 1)).first_bad == (0,)


def test_nothing_is_kept_alive(path):
    mx.synchronize()
    before = mx.get_active_memory()
    arrays = [mx.ones((600, 500)), mx.full((600, 500), math.nan, mx.bfloat16).T, mx.ones(5)]
    references = [sys.getrefcount(array) for array in arrays]
    assert nonfinite(arrays) == [False, True, False]
    assert [statistics(array).nan for array in arrays] == [0, 300_000, 0]
    assert [sys.getrefcount(array) for array in arrays] == references
    del arrays
    mx.synchronize()
    assert mx.get_active_memory() - before < 100_000


def test_the_random_stream_is_untouched(path):
    mx.random.seed(3)
    expected = mx.random.uniform(shape=(4,)).tolist()
    mx.random.seed(3)
    assert self_check().problems == ()
    assert mx.random.uniform(shape=(4,)).tolist() == expected


def test_checking_inside_grad_leaves_the_gradient_alone(path):
    def loss(x):
        squares = x * x
        assert nonfinite([squares]) == [False]
        assert statistics(squares).finite_max == 81
        return squares.sum()

    assert mx.grad(loss)(mx.arange(10.0)).tolist() == list(range(0, 20, 2))


def test_a_placeholder_raises_and_costs_no_fallback(path):
    with pytest.raises(ValueError, match="eval"):
        mx.vmap(lambda x: x + nonfinite([x * 2])[0])(mx.ones((2, 9)))
    assert path.__name__.endswith(scan_path())


def test_float64_is_checked_without_a_change_of_the_default_device(path, monkeypatch):
    array = mx.array(np.array([1e300, math.inf]), mx.float64)
    monkeypatch.delattr(mx, "stream")  # it would change the device of every thread
    assert nonfinite([array]) == [True]
    assert statistics(array) == Statistics(2, 0, 1, 0, (1,), 1e300, 1e300)


def test_numpy_error_settings_do_not_matter(path):
    signalling = mx.array(np.array([0x7F80_0001, 1], np.uint32)).view(mx.float32)
    with np.errstate(all="raise"):
        assert statistics(signalling) == Statistics(2, 1, 0, 0, (0,), 2.0**-149, 2.0**-149)


def test_a_huge_broadcast_is_read_once_on_the_cpu():
    rows = 1 << 20
    with mx.stream(mx.cpu):
        values = mx.broadcast_to(mx.array([1.0, math.nan, -3.0]), (rows, rows, 3))
        indices = mx.broadcast_to(mx.array([[0], [7]]), (rows, 2, rows))
        assert nonfinite([values, values[..., ::2]]) == [True, False]
        assert statistics(values) == Statistics(3 * rows**2, rows**2, 0, 0, (0, 0, 1), -3, 1)
        assert statistics(indices).finite_max == 7


@pytest.mark.parametrize("shape", [(2**31 - 1, 3), (3, 2**31 - 1), (2, 2**16, 2**16)])
def test_blocks_cover_an_array_too_large_to_flatten(shape):
    covered = 0
    for offset, block in blocks(mx.broadcast_to(mx.array(1.0), shape), 1 << 24):
        assert offset == covered
        assert 0 < block.size <= 1 << 24
        covered += block.size
    assert covered == math.prod(shape)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_float32_is_finite_and_the_next_is_not(sign):
    largest, infinite = (mx.array([1.0, sign * x]) for x in (3.4028234e38, float("inf")))
    assert nonfinite([largest, infinite, largest]) == [False, True, False]

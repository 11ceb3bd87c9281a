"""Arrays that repeat themselves keep their values, and give up their memory."""

import mlx.core as mx
import numpy as np
import pytest
from support import bytes_of

from mlxnan import checks
from mlxnan.checks import compare, masks
from mlxnan.checks.compact import compact, free_all_nan

SHAPE = 16, 64, 128


def full(core, dtype):
    return mx.contiguous(mx.broadcast_to(core.astype(dtype), SHAPE))


def freed_by(change, array):
    mx.eval(array)
    mx.synchronize()
    before = mx.get_active_memory()
    change(array)
    mx.synchronize()
    return before - mx.get_active_memory()


@pytest.mark.parametrize("dtype", [mx.bool_, mx.bfloat16, mx.float32])
@pytest.mark.parametrize("varies", [(1, 1, 1), (16, 1, 1), (1, 64, 128), (16, 1, 128)])
def test_axes_on_which_nothing_changes_take_no_memory(dtype, varies):
    array = full(mx.random.bernoulli(shape=varies, key=mx.random.key(0)), dtype)
    before = bytes_of(array)
    assert freed_by(compact, array) > 0.8 * array.nbytes
    assert (array.shape, array.dtype, bytes_of(array)) == (SHAPE, dtype, before)


def test_one_element_that_differs_is_kept():
    mask = masks.only(SHAPE, (3, 4, 5))
    assert masks.nonempty({0: mask, 1: mask & ~mask}).keys() == {0}
    assert np.argwhere(np.array(mask)).tolist() == [[3, 4, 5]]
    [row] = masks.nonempty({0: full(mx.arange(64)[:, None] == 2, mx.bool_)}).values()
    assert masks.count(row) == 16 * 128


def test_marks_have_each_nan_and_the_sign_of_each_inf():
    array = mx.random.normal(SHAPE, key=mx.random.key(0))
    array[1], array[2], array[3, 4, 5] = mx.nan, -mx.inf, mx.inf
    marks = masks.marks({0: array})[0]
    assert mx.array_equal(marks, mx.where(mx.isfinite(array), 0, array), equal_nan=True)


def test_only_an_array_of_nothing_but_nan_is_freed():
    array = full(mx.array(mx.nan), mx.float16)
    assert freed_by(lambda x: free_all_nan([x]), array) > 0.8 * array.nbytes
    assert mx.isnan(array).all()
    array[0, 0, 0] = 1
    free_all_nan([array])
    assert array[0, 0, 0] == 1


def test_the_statistics_of_many_arrays_are_those_of_each():
    large = mx.arange(300_000.0) - 7
    arrays = [large, mx.array([mx.nan, 2]), mx.log(large), mx.full(300_000, mx.nan), mx.arange(3)]
    found = checks.statistics_of_each(arrays)
    assert [each.nan for each in found] == [0, 1, 7, 300_000, 0]
    assert found == list(map(checks.statistics, arrays))


def test_a_distance_is_over_all_blocks_of_a_large_array():
    mx.reset_peak_memory()
    old = mx.ones(400_000).at[0].add(3)
    assert compare.distance({0: old.at[-1].add(1)}, {0: old}) == 0.25

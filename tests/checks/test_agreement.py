"""Every path gives numpy's answers."""

import math

import mlx.core as mx
import numpy as np
import pytest
from checks.reference import (
    FLOATS,
    INTEGERS,
    expected_statistics,
    random_array,
    to_mlx,
    to_numpy,
)

from mlxnan.checks import (
    Statistics,
    any_nan,
    cpu,
    nonfinite,
    scan_path,
    statistics,
    statistics_of_each,
)

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize("seed", range(4))
def test_random_arrays(path, seed, monkeypatch):
    if seed % 2:  # small limits send these arrays the way that huge ones go
        monkeypatch.setattr(path, "BLOCK", 1000)
        monkeypatch.setattr(cpu, "ARGMAX_BYTES", 64)
        monkeypatch.setattr(cpu, "CHUNK_BYTES", 1024)
    rng = np.random.default_rng(seed)
    names = rng.permutation(FLOATS * 30 + INTEGERS * 4 + ["bool"] * 2).tolist()
    arrays = [random_array(rng, name) for name in names]
    expected = [expected_statistics(array) for array in arrays]
    healthy = [a for a, found in zip(arrays, expected, strict=True) if found.first_bad is None]

    assert nonfinite(arrays) == [found.first_bad is not None for found in expected]
    assert nonfinite(healthy) == [False] * len(healthy)
    assert statistics_of_each(arrays) == expected
    assert path.__name__.endswith(scan_path())


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_every_bit_pattern(path, dtype):
    bits = np.arange(1 << 16).astype(np.uint16)
    patterns = mx.array(bits).view(dtype)
    finite = np.isfinite(to_numpy(patterns))
    bad = [mx.array(pattern[None]).view(dtype) for pattern in bits[~finite]]

    assert nonfinite([mx.array(bits[finite]).view(dtype), *bad]) == [False] + [True] * len(bad)
    for array in [patterns, *patterns.reshape(64, -1)]:
        assert statistics(array) == expected_statistics(array)


@pytest.mark.parametrize("name", FLOATS)
def test_one_bad_value_is_found_wherever_it_is(path, name, monkeypatch):
    monkeypatch.setattr(cpu, "CHUNK_BYTES", 1 << 13)
    size = 300_001  # more than one block of the CPU path, and many threadgroups
    for position, value in [(0, NAN), (4096, -INF), (1 << 18, INF), (size - 1, -NAN)]:
        values = np.ones(size, "float32" if name == "bfloat16" else name)
        values[position] = value
        array = to_mlx(values, name)
        assert nonfinite([mx.ones(3), array, mx.ones(20_000)]) == [False, True, False]
        assert statistics(array).first_bad == (position,)


def test_a_complex_element_counts_once(path):
    parts = [(1, -2), (NAN, INF), (-INF, INF), (500, -INF), (-500, NAN), (0, 3)]
    array = mx.array(np.array(parts, np.float32).view(np.complex64).ravel())
    assert statistics(array) == Statistics(6, 2, 1, 1, (1,), -2.0, 3.0)


def test_scalar_and_empty_arrays(path):
    assert nonfinite([]) == []
    assert nonfinite([mx.array(NAN), mx.zeros((0, 4)), mx.array(2.0)]) == [True, False, False]
    assert statistics(mx.array(-INF)) == Statistics(1, 0, 0, 1, (), None, None)
    assert statistics(mx.zeros((0, 4))) == Statistics(0, 0, 0, 0, None, None, None)


def test_an_inf_is_no_nan(path):
    others = [mx.array([INF, -INF]), mx.arange(3)]
    assert not any_nan(others) and any_nan([*others, mx.array([1, NAN])])


def test_a_view_is_judged_without_its_neighbours(path):
    parent = mx.array([[1.0, NAN]] * 20)
    assert nonfinite([parent[:, 0], parent[:, 1], parent[3, :1]]) == [False, True, False]

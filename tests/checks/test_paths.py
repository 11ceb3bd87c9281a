"""Choosing a path, the self-check, and falling back."""

import math
import warnings

import mlx.core as mx
import numpy as np
import pytest

import mlxnan
from mlxnan.checks import metal, nonfinite, paths, scan_path, self_check, statistics

LARGE = paths.SMALL + 1


def test_the_path_follows_the_default_device():
    on_gpu = mx.default_device().type == mx.gpu
    assert scan_path() == ("cpu" if not on_gpu else "metal" if mx.metal.is_available() else "plain")
    with mx.stream(mx.cpu):
        assert scan_path() == "cpu"
        assert str(self_check()) == "cpu against plain: 20 of 20 cases agree"


def test_the_kernels_pass_their_self_check(first_use_on_metal):
    assert str(self_check()) == "metal against plain: 20 of 20 cases agree"
    assert scan_path() == "metal"


def test_small_arrays_and_numpy_runs_launch_and_build_nothing(emulator, first_use_on_metal):
    assert scan_path() == "metal"
    assert nonfinite([mx.ones((256, 256)), mx.array(math.nan)]) == [False, True]
    assert statistics(mx.ones((256, 256))).finite_max == 1
    assert mlxnan.scan(np.full(3 * LARGE, np.inf, np.float32)).found
    assert emulator.launched == []


def test_small_arrays_that_add_up_share_a_launch(emulator, first_use_on_metal):
    assert nonfinite([mx.ones(LARGE // 10)] * 11) == [False] * 11
    assert emulator.launched


def test_only_a_kernel_that_is_needed_is_checked_and_only_once(emulator, first_use_on_metal):
    array = mx.ones(LARGE, mx.float16)
    assert statistics(array).finite_max == 1
    assert len(emulator.launched) > 1 and len(set(emulator.launched)) == 1
    emulator.launched.clear()
    assert statistics(array).finite_max == 1
    assert len(emulator.launched) == 1


def test_the_self_check_sees_every_variant(emulator, first_use_on_metal, nothing_is_small):
    assert self_check().problems == ()
    checked = set(emulator.launched)
    emulator.launched.clear()
    for shape in [(), (3,), (4, 5)]:
        for dtype in metal.FLOAT_DTYPES:
            nonfinite([mx.zeros(shape, dtype), mx.zeros(9, dtype)])
            statistics(mx.zeros(shape, dtype))
    assert set(emulator.launched) == checked
    assert not paths._unchecked


@pytest.mark.parametrize(
    ("wrong", "problem"),
    [("nans += 2u", "statistics of float32 gave"), ("nuns += 1u", "raised KernelError")],
)
def test_a_failed_self_check_falls_back_with_one_warning(plant, first_use_on_metal, wrong, problem):
    plant("statistics.metal", "nans += 1u", wrong)
    with pytest.warns(RuntimeWarning, match=f"^mlxnan: .*self-check.*{problem}") as warned:
        assert statistics(mx.full(LARGE, math.nan)).nan == LARGE
        assert nonfinite([mx.full(LARGE, math.inf)]) == [True]
    assert len(warned) == 1
    assert scan_path() == "cpu"
    assert problem in str(self_check())


def test_a_later_failure_falls_back_with_one_warning(plant, first_use_on_metal):
    values = mx.full(LARGE, math.nan)
    assert statistics(values).nan == LARGE
    plant("statistics.metal", "nans += 1u", "nuns += 1u")
    with pytest.warns(RuntimeWarning, match="^mlxnan: the Metal kernels raised") as warned:
        assert statistics(values).nan == LARGE
        assert nonfinite([values, mx.ones(LARGE)]) == [True, False]
    assert len(warned) == 1
    assert scan_path() == "cpu"


def test_the_fallback_still_answers_where_warnings_are_errors(monkeypatch, nothing_is_small):
    shown = []
    monkeypatch.setattr("mlxnan.checks.paths._device_path", lambda: metal)
    monkeypatch.setattr("mlxnan.checks.paths._metal_path", metal)
    monkeypatch.setattr(metal, "nonfinite", None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.showwarning = lambda message, *args, **kwargs: shown.append(str(message))
        assert nonfinite([mx.array(math.nan), mx.ones(9)]) == [True, False]
    assert len(shown) == 1 and "checked on the CPU instead" in shown[0]


@pytest.mark.skipif(mx.metal.is_available(), reason="needs an MLX that refuses to launch kernels")
def test_an_error_from_mlx_falls_back(monkeypatch, nothing_is_small):
    monkeypatch.setattr("mlxnan.checks.paths._device_path", lambda: metal)
    monkeypatch.setattr("mlxnan.checks.paths._metal_path", metal)
    with pytest.warns(RuntimeWarning, match="^mlxnan: .*metal_kernel"):
        assert nonfinite([mx.array(math.nan), mx.ones(9)]) == [True, False]

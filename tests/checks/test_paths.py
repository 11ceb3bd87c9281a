"""Choosing a path, the self-check, and falling back."""

import math
import warnings

import mlx.core as mx
import pytest

from mlxnan.checks import first_out_of_range, metal, nonfinite, scan_path, self_check, statistics


def test_the_path_follows_the_default_device():
    on_gpu = mx.default_device().type == mx.gpu
    assert scan_path() == ("cpu" if not on_gpu else "metal" if mx.metal.is_available() else "plain")
    with mx.stream(mx.cpu):
        assert scan_path() == "cpu"
        assert str(self_check()) == "cpu against plain: 32 of 32 cases agree"


def test_the_kernels_pass_their_self_check(first_use_on_metal):
    assert str(self_check()) == "metal against plain: 32 of 32 cases agree"
    assert scan_path() == "metal"


def test_the_self_check_runs_once_and_sees_every_variant(emulator, first_use_on_metal):
    assert scan_path() == "metal"
    checked = set(emulator.launched)
    emulator.launched.clear()
    for shape in [(), (3,), (4, 5)]:
        for dtype in metal.FLOAT_DTYPES:
            nonfinite([mx.zeros(shape, dtype), mx.zeros(9, dtype)])
            statistics(mx.zeros(shape, dtype))
        for dtype in [mx.int8, mx.uint16, *metal.INDEX_DTYPES]:
            first_out_of_range(mx.zeros(shape, dtype), 1)
    assert len(emulator.launched) == 3 * (4 * 2 + 6)
    assert set(emulator.launched) == checked


@pytest.mark.parametrize(
    ("wrong", "problem"),
    [("nans += 2u", "statistics of float32 gave"), ("nuns += 1u", "raised KernelError")],
)
def test_a_failed_self_check_falls_back_with_one_warning(plant, first_use_on_metal, wrong, problem):
    plant("statistics.metal", "nans += 1u", wrong)
    with pytest.warns(RuntimeWarning, match=f"^mlxnan: .*self-check.*{problem}") as warned:
        assert statistics(mx.array([1.0, math.nan])).nan == 1
        assert nonfinite([mx.array(math.inf)]) == [True]
    assert len(warned) == 1
    assert scan_path() == "cpu"
    assert problem in str(self_check())


def test_a_later_failure_falls_back_with_one_warning(plant, first_use_on_metal):
    assert scan_path() == "metal"
    plant("indices.metal", "break;", "brake;")
    with pytest.warns(RuntimeWarning, match="^mlxnan: the Metal kernels raised") as warned:
        assert first_out_of_range(mx.arange(9), 4) == (4,)
        assert first_out_of_range(mx.arange(9), 9) is None
    assert len(warned) == 1
    assert scan_path() == "cpu"


def test_the_fallback_still_answers_where_warnings_are_errors(monkeypatch):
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
def test_an_error_from_mlx_falls_back(monkeypatch):
    monkeypatch.setattr("mlxnan.checks.paths._device_path", lambda: metal)
    monkeypatch.setattr("mlxnan.checks.paths._metal_path", None)
    with pytest.warns(RuntimeWarning, match="^mlxnan: .*metal_kernel"):
        assert nonfinite([mx.array(math.nan), mx.ones(9)]) == [True, False]

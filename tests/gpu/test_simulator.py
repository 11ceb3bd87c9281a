"""The simulated GPU differs from the CPU as it should, so a broken one cannot pass for it."""

import os

import mlx.core as mx
import numpy as np
import pytest
from support import ON_THE_CPU, python

from mlxnan import checks


@pytest.fixture(autouse=True)
def simulated(pytestconfig):
    if not pytestconfig.getoption("gpu") and not os.environ.get("SIMULATED_GPU"):
        pytest.skip("needs `pytest --gpu`")


@pytest.mark.float64_refused
def test_float64_is_refused_and_logged_here_and_in_a_child(tmp_path, float64_refusals):
    with pytest.raises(ValueError, match="float64 is not supported on the GPU"):
        mx.ones(2).astype(mx.float64)
    child = python(tmp_path, "-c", "import mlx.core as mx; mx.ones(2).astype(mx.float64)")
    assert "float64 is not supported on the GPU" in child.stderr
    assert len(float64_refusals.read_text().splitlines()) == 2


def test_a_child_can_be_put_on_the_cpu(tmp_path):
    source = "import mlx.core as mx; print(mx.default_device())"
    assert python(tmp_path, "-c", source, env=ON_THE_CPU).stdout == "Device(cpu, 0)\n"


def test_only_the_gpu_flushes_subnormals():
    tiny = mx.array([1e-40])
    assert (tiny * 2).item() == 0
    assert mx.multiply(tiny, 2, stream=mx.cpu).item() > 0


def test_a_scatter_adds_the_same_updates_in_a_new_order():
    updates = np.random.default_rng(0).normal(size=(500, 8)).astype(np.float32)
    rows = mx.arange(500) % 2
    first, second = (np.array(mx.zeros((2, 8)).at[rows].add(mx.array(updates))) for _ in range(2))
    assert (first != second).any()
    np.testing.assert_allclose(first, updates.reshape(250, 2, 8).sum(0), atol=1e-3)


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "mxfp8", "nvfp4"])
def test_quantizing_gives_what_the_cpu_gives(mode):
    def round_trip(stream):
        parts = mx.quantize(mx.sin(mx.arange(256)).reshape(4, 64), mode=mode, stream=stream)
        return mx.dequantize(*parts, mode=mode, stream=stream).tolist()

    assert round_trip(mx.gpu) == round_trip(mx.cpu)


def test_our_kernels_run_and_pass_their_self_check():
    assert str(checks.self_check()) == "metal against plain: 20 of 20 cases agree"


def test_any_other_kernel_passes_nan_on():
    kernel = mx.fast.metal_kernel("copy", ["x"], ["y"], "y[0] = x[0];")
    launch = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1), "output_shapes": [(1,)]}
    for value, is_nan in [(1.0, False), (np.nan, True)]:
        (y,) = kernel(inputs=[mx.array([value])], output_dtypes=[mx.float32], **launch)
        assert mx.isnan(y).item() == is_nan

"""mlx-lm makes its Metal kernels at import, before anything is watched."""

import mlx.core as mx
import pytest
from support import needs_metal, source_of

import mlxnan

pytest.importorskip("mlx_lm")
from lm import tiny

pytestmark = needs_metal


@pytest.fixture(scope="module", params=["qwen3_next", "mamba2"])
def step(request):
    """One decoding step, which is where both models call a kernel."""
    model = tiny.build(request.param)

    def decode(before, after):
        cache = model.make_cache()
        model(mx.array([[1, 2]]), cache=cache)
        cache[0][1] = cache[0][1] + mx.sqrt(before)  # the first layer's recurrent state
        return model(mx.array([[3]]), cache=cache).sum() + mx.log(after)

    return decode


def watched(step):
    def call(*args):
        with mlxnan.watch():
            mx.eval(step(*args))

    return call


@pytest.mark.parametrize("guard", [pytest.param(mlxnan.compile, marks=pytest.mark.slow), watched])
@pytest.mark.parametrize(("op", "values"), [("sqrt", (-1.0, 1.0)), ("log", (1.0, -1.0))])
def test_a_fault_before_or_after_a_kernel_has_its_origin(step, guard, op, values):
    with pytest.raises(mlxnan.NonFiniteError) as raised:
        guard(step)(*map(mx.array, values))
    report = raised.value.report
    assert f"mx.{op}(" in source_of(report.origin)
    assert any("mlx_lm" in frame.file for frame in report.unseen)


@pytest.mark.slow
def test_strict_checks_a_healthy_step(step):
    assert mx.isfinite(mlxnan.compile(step, strict=True)(mx.array(1.0), mx.array(1.0)))

"""`mlx_lm lora`, unmodified, with a learning rate that is too high."""

import mlx.core as mx
import pytest
from lm import commands

import mlxnan

pytest.importorskip("mlx_lm")


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 2])
def test_lora_that_diverges(tmp_path, accumulation):
    flags = "--optimizer", "sgd", "--iters", 40, "--save-every", 99
    flags += "--grad-accumulation-steps", accumulation
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        commands.run(commands.lora(tmp_path, *flags, "--learning-rate", 30, dtype=mx.float16))
    found, fix = caught.value.report.divergence, caught.value.report.fixes[0]
    assert (found.cause, fix.verdict) == ("step-size", "cures") and ".lora_" in found.parameter
    rate = fix.change.split()[-1].rstrip(")")
    (again := tmp_path / "again").mkdir()
    commands.run(commands.lora(again, *flags, "--learning-rate", rate, dtype=mx.float16))
    (saved,) = commands.saved_weights(again)
    assert all(mx.isfinite(x).all() for x in mx.load(str(saved)).values())

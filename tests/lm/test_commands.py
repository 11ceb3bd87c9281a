"""mlx-lm's own commands, unmodified."""

import os
from pathlib import Path

import mlx.core as mx
import pytest
from lm import commands, tiny
from lm.commands import convert, generate, lora
from support import assert_trained_alike, bisect, python

import mlxnan

pytest.importorskip("mlx_lm")

HERE = Path(__file__).parent
WITH_OUR_HELPERS = {"PYTHONPATH": os.pathsep.join([str(HERE.parent), str(HERE.parents[1])])}
UP = "model.layers.1.mlp.up_proj.weight"
GATE = "model.layers.1.block_sparse_moe.gate.weight"
NAN_WEIGHT = {UP: ((2, 7), mx.nan)}
UNKNOWN_WORD = {"texts": [*commands.TEXTS[:3], "t20 t21 t49 t22"], "more_words": 2}
STRAY = {"kind": "index", "module": "model.embed_tokens", "value": "49", "index": [0, 2]}

# The command, and fields of the origin.
FAULTY = {
    "weight": (lambda at: generate(at, planted=NAN_WEIGHT), {"input": UP, "index": [2, 7]}),
    "weight under a quantized cache": (
        lambda at: generate(
            at,
            *("--kv-bits", 8, "--kv-group-size", 32, "--quantized-kv-start", 0),
            planted={"model.layers.0.self_attn.k_proj.weight": ((0, 0), mx.nan)},
        ),
        {"input": "model.layers.0.self_attn.k_proj.weight"},
    ),
    "router": (
        lambda at: generate(at, architecture="mixtral", planted={GATE: ((3, 0), mx.nan)}),
        {"input": GATE},
    ),
    "router in training": (
        lambda at: lora(at, architecture="mixtral", planted={GATE: ((3, 0), mx.nan)}),
        {"input": GATE},
    ),
    "scale": (
        lambda at: lora(at, bits=4, planted={UP.replace("weight", "scales"): ((1, 1), mx.inf)}),
        {"input": UP.replace("weight", "scales")},
    ),
    "temperature": (
        lambda at: generate(at, "--temp", 1e-5, dtype=mx.float16),
        {"op": "multiply", "kind": "inf"},
    ),
    "token": (lambda at: lora(at, "--save-every", 9, **UNKNOWN_WORD), STRAY),
    "token under checkpoint and accumulation": (
        lambda at: lora(
            at,
            *("--save-every", 9, "--grad-checkpoint", "--grad-accumulation-steps", 2),
            architecture="qwen3",
            **UNKNOWN_WORD,
        ),
        STRAY,
    ),
    "adam in float16": (
        lambda at: lora(at, "--fine-tune-type", "full", dtype=mx.float16),
        {"op": "divide", "phase": "forward"},
    ),
    "convert to float16": (
        lambda at: convert(at, "--dtype", "float16", planted={UP: ((2, 7), 1e5)}),
        {"op": "astype", "kind": "inf", "index": [2, 7]},
    ),
    "quantize": (lambda at: convert(at, "-q", planted=NAN_WEIGHT), {"input": UP}),
    "quantize to mxfp4": (
        lambda at: convert(at, "-q", "--q-mode", "mxfp4", planted=NAN_WEIGHT),
        {"input": UP},
    ),
}


@pytest.fixture
def own_layers(monkeypatch):
    """--grad-checkpoint patches the layer's class for good."""
    from mlx_lm.models.qwen3 import TransformerBlock

    monkeypatch.setattr(TransformerBlock, "__call__", TransformerBlock.__call__)


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_named_and_nothing_is_saved(name, tmp_path, uncompiled, own_layers):
    command, fields = FAULTY[name]
    words = command(tmp_path)

    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch(strict=True):
        commands.run(words)

    print(caught.value.report)
    origin = caught.value.report.to_dict()["origin"]
    assert {field: origin[field] for field in fields} == fields
    assert not commands.saved_weights(tmp_path)


@pytest.mark.slow
def test_healthy_commands_print_and_save_the_same_under_bisect(tmp_path):
    alone = python(tmp_path, "-m", "lm.commands", "alone", env=WITH_OUR_HELPERS, timeout=900)
    assert len(alone.stdout.splitlines()) == len(commands.HEALTHY), alone.stderr

    done, report = bisect(tmp_path, "-m", "lm.commands", "watched", env=WITH_OUR_HELPERS)

    assert (done.returncode, report["found"], report["unseen"]) == (0, False, []), done.stderr
    assert done.stdout == alone.stdout
    saved = [
        [mx.load(str(path)) for path in sorted(tmp_path.glob(f"{run}/*/out/*.safetensors"))]
        for run in ("alone", "watched")
    ]
    assert_trained_alike(*saved, tolerance=1e-5)  # the learning rate


@pytest.mark.slow
def test_every_architecture_generates_with_no_alarm_and_only_metal_kernels_unseen(tmp_path):
    alone = python(tmp_path, HERE / "every_architecture.py")
    assert len(alone.stdout.splitlines()) == 2 * len(tiny.ARCHITECTURES), alone.stderr

    done, report = bisect(tmp_path, HERE / "every_architecture.py")

    assert (done.returncode, report["found"]) == (0, False), done.stderr
    with_kernels = {"ssm.py", "gated_delta.py"} if mx.metal.is_available() else set()
    assert {Path(call["file"]).name for call in report["unseen"]} == with_kernels
    assert done.stdout == alone.stdout

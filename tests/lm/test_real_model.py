"""A real model, HuggingFaceTB/SmolLM2-135M-Instruct (Apache 2.0), which is downloaded once."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from support import bisect, python

pytest.importorskip("mlx_lm")
pytestmark = pytest.mark.slow

WEIGHT = "model.layers.17.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def model():
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


def generate(model):
    words = "-m mlx_lm generate --max-tokens 5 --temp 0.7 --seed 0 --verbose False"
    return *words.split(), "--model", model, "--ignore-chat-template", "--prompt", "Once upon"


def test_generate_prints_the_same_text(model, tmp_path):
    alone = python(tmp_path, *generate(model))
    assert alone.stdout.strip(), alone.stderr

    done, report = bisect(tmp_path, *generate(model))

    assert (done.returncode, report["found"], report["unseen"]) == (0, False, []), done.stderr
    assert done.stdout == alone.stdout


def test_lora_raises_no_alarm(model, tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps({"text": "Two and two make four."}))
    words = "-m mlx_lm lora --train --iters 2 --batch-size 1 --num-layers 1 --max-seq-length 6"

    done, report = bisect(tmp_path, *words.split(), "--model", model, "--data", tmp_path)

    assert (done.returncode, report["found"], report["unseen"]) == (0, False, []), done.stderr
    assert (tmp_path / "adapters" / "adapters.safetensors").exists()


def test_a_planted_nan_weight_is_named(model, tmp_path):
    damaged = shutil.copytree(model, tmp_path / "model", ignore=lambda *_: ["model.safetensors"])
    weights = mx.load(str(model / "model.safetensors"))
    weights[WEIGHT][40, 900] = mx.nan
    mx.save_safetensors(str(damaged / "model.safetensors"), weights)

    done, report = bisect(tmp_path, *generate(damaged))

    assert done.returncode == 1, done.stderr
    assert (report["origin"]["input"], report["origin"]["index"]) == (WEIGHT, [40, 900])

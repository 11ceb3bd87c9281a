"""Unmodified `mlx_lm lora --mask-prompt`, where one prompt leaves no room for its answer."""

import json

import mlx.core as mx
import mlx.optimizers as optim
import pytest
from lm import commands, tiny
from support import assert_trained_alike, bisect

import mlxnan

pytest.importorskip("mlx_lm")

LONG = tiny.text(11, length=40)


def lora(folder, *flags):
    words = commands.lora(folder, "--mask-prompt", "--max-seq-length", 32, "--iters", 8, *flags)
    prompts = [tiny.text(0), LONG, tiny.text(1), tiny.text(2)]
    for name, part in ("train", prompts), ("valid", prompts[:2]):
        rows = [json.dumps({"prompt": prompt, "completion": tiny.text(3)}) for prompt in part]
        (folder / "data" / f"{name}.jsonl").write_text("\n".join(rows))
    path = folder / "model" / "tokenizer_config.json"
    template = {"chat_template": "{% for m in messages %}{{ m.content }} {% endfor %}"}
    path.write_text(json.dumps(json.loads(path.read_text()) | template))
    return words


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--grad-accumulation-steps", 2, "--grad-checkpoint")])
def test_the_adapter_is_finite_and_the_sample_is_named(tmp_path, flags):
    done, report = bisect(tmp_path, "--on-nan", "skip", "-m", "mlx_lm", *lora(tmp_path, *flags))
    skips = report["skipped"]["steps"]
    assert done.returncode == 1 and report["origin"]["stack"][-1]["function"] == "default_loss"
    assert len(skips) == 2 and skips[0]["step"] <= 4 < skips[1]["step"]  # once in each epoch
    assert all(LONG.startswith(skip["batch"][0]["text"]) for skip in skips)
    assert LONG[:30] in done.stderr and "skipped 2 of 8 steps" in done.stderr
    files = commands.saved_weights(tmp_path)
    adapters = [array for file in files for array in mx.load(str(file)).values()]
    assert len(files) == 5 and all(mx.isfinite(array).all() for array in adapters)
    assert all(array.any() for array in mx.load(str(files[-1])).values())  # it has trained


@pytest.mark.slow
def test_the_trainer_ends_with_the_weights_of_a_run_without_the_sample(tmp_path):
    from mlx_lm.tuner import TrainingArgs, linear_to_lora_layers, train

    def trained(prompts):
        model = tiny.build()
        model.freeze()
        linear_to_lora_layers(model, 1, {"rank": 2, "scale": 1.0, "dropout": 0.0})
        data = [(mx.arange(i, i + 8)[None], mx.array([[n, 8]])) for i, n in prompts.items()]
        settings = TrainingArgs(iters=len(data), adapter_file=tmp_path / "adapter.safetensors")
        optimizer = optim.Adam(optim.cosine_decay(0.01, 10))
        train(model, optimizer, [], args=settings, iterate_batches=lambda **_: iter(data))
        return mx.load(str(settings.adapter_file))

    expected = trained({1: 2, 2: 3, 4: 2})
    with pytest.warns(RuntimeWarning, match="Skipped Step 1,"), mlxnan.watch(on_nan="skip"):
        adapter = trained({0: 20, 1: 2, 2: 3, 3: 20, 4: 2})
    assert_trained_alike(adapter, expected, 1e-5)

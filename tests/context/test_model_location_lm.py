"""The same terms for mlx-lm's own models, trainer and generation loop."""

import importlib

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

import mlxnan
from mlxnan.report.sections.model_location import ModelLocation

pytest.importorskip("mlx_lm")
pytestmark = pytest.mark.usefixtures("uncompiled")

CONFIG = {
    **{"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "rms_norm_eps": 1e-6},
    **{"num_local_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": False},
}
RARE = 31


def build(name, dtype=mx.float32):
    mx.random.seed(0)
    module = importlib.import_module(f"mlx_lm.models.{name}")
    model = module.Model(module.ModelArgs.from_dict(CONFIG | {"model_type": name}))
    model.set_dtype(dtype)
    return model


def large_only_for_the_rare_token(model):
    """Feature 0, which no attention then spreads to other tokens."""
    model.model.embed_tokens.weight[:, 0] = 0
    model.model.embed_tokens.weight[RARE, 0] = 1e4
    for block in model.layers:
        block.self_attn.o_proj.weight *= 0


def report_of(action):
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        action()
    return caught.value.report


def generate(model, prompt):
    from mlx_lm.generate import generate_step

    return report_of(lambda: list(generate_step(mx.array(prompt), model, max_tokens=4)))


@pytest.mark.parametrize("prompt", [[1, 2, 3, RARE], [1, 2, 3, RARE, 4, 5]])
def test_the_position_counts_the_tokens_in_the_cache(prompt):
    model = build("llama")
    model.model.embed_tokens.weight[RARE, 7] = mx.nan
    terms = generate(model, prompt).terms
    assert terms == ModelLocation(weight="model.embed_tokens.weight", position=3, token=RARE)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("length", [5, 40])  # mlx-lm sorts the tokens by expert from 32 on
def test_the_expert_and_the_token_of_an_overflow(length, quantized):
    model, tokens = build("mixtral"), mx.ones((2, length // 2 + 1), mx.int32)
    tokens[1, 2] = RARE
    layer = model.layers[1]
    large_only_for_the_rare_token(model)
    model.layers[0].block_sparse_moe.switch_mlp.down_proj.weight *= 0
    layer.block_sparse_moe.gate.weight[2, 0] = 100
    layer.block_sparse_moe.switch_mlp.up_proj.weight[2, 5, 0] = 1e38
    if quantized:
        nn.quantize(model, 32, 8, class_predicate=lambda path, _: path.endswith("_proj"))
    terms = mlxnan.explain(model, (tokens,)).terms
    weight = "model.layers.1.block_sparse_moe.switch_mlp.up_proj.weight"
    assert terms == ModelLocation(layer=1, expert=2, weight=weight, row=1, position=2, token=RARE)


@pytest.mark.parametrize("part", ["weight", "scales"])
def test_the_expert_of_a_damaged_weight(part):
    model = build("mixtral")
    if part == "scales":
        nn.quantize(model, 32, 4)
    model.layers[0].block_sparse_moe.switch_mlp.down_proj[part][3, 1, 0] = mx.nan
    terms = generate(model, list(range(30))).terms
    weight = f"model.layers.0.block_sparse_moe.switch_mlp.down_proj.{part}"
    assert (terms.layer, terms.expert, terms.weight) == (0, 3, weight)


@pytest.mark.parametrize("checkpoint", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_step_and_the_row_in_lora(tmp_path, monkeypatch, checkpoint):
    from mlx_lm.tuner.trainer import TrainingArgs, train
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model = build("llama")
    block = type(model.layers[0])
    monkeypatch.setattr(block, "__call__", block.__call__)  # checkpointing replaces it for good
    large_only_for_the_rare_token(model)
    model.layers[0].mlp.up_proj.weight[5, 0] = 1e38
    model.freeze()
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": 1.0, "dropout": 0.1})

    def batches(**_):
        for step in (1, 2, 3):
            tokens = mx.random.randint(0, RARE, (4, 9))
            tokens[2, 5] = RARE if step == 3 else 0
            yield tokens, mx.array([[0, 9]] * 4)

    args = TrainingArgs(adapter_file=str(tmp_path / "a.safetensors"), grad_checkpoint=checkpoint)
    report = report_of(
        lambda: train(model, optim.Adam(1e-3), [], None, args, iterate_batches=batches)
    )
    weight = "model.layers.0.mlp.up_proj.weight"
    assert report.terms == ModelLocation(
        layer=0, weight=weight, step=3, row=2, position=5, token=RARE
    )
    assert (report.batch.alone, report.batch.rest_finite) == ((2,), True)

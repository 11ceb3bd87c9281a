"""Headroom of mlx-lm's models, checked against the outputs of their modules."""

import importlib
from collections import defaultdict

import mlx.core as mx
import mlx.nn as nn
import pytest
from support import explain

pytest.importorskip("mlx_lm")
pytestmark = pytest.mark.usefixtures("uncompiled")

CONFIG = {
    **{"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "rms_norm_eps": 1e-6},
    **{"num_local_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": False},
}


def outputs_by_module(model, tokens, monkeypatch):
    names = {id(module): name for name, module in model.named_modules()}
    largest, call = defaultdict(float), nn.Linear.__call__

    def measured(self, x):
        y = call(self, x)
        largest[names[id(self)]] = max(largest[names[id(self)]], mx.abs(y).max().item())
        return y

    with monkeypatch.context() as patch:
        patch.setattr(nn.Linear, "__call__", measured)
        model(tokens)
    return largest


@pytest.mark.parametrize(
    ("name", "dtype", "masks"),
    [("llama", mx.bfloat16, 0), ("mixtral", mx.float32, 0), ("gemma2", mx.bfloat16, 1)],
    ids=["llama", "mixtral", "gemma2"],
)
def test_a_training_step(name, dtype, masks, monkeypatch):
    module = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(CONFIG | {"model_type": name}))
    model.set_dtype(dtype)
    tokens = mx.random.randint(0, 32, (2, 6))
    mx.eval(model.parameters(), tokens)
    expected = outputs_by_module(model, tokens, monkeypatch)

    def loss():
        return nn.losses.cross_entropy(model(tokens), tokens, reduction="mean")

    headroom = explain(nn.value_and_grad(model, loss)).headroom
    layers = {layer.name: layer for layer in headroom.layers}
    assert len(expected) >= 10
    assert {name: layers[name].activation.value for name in expected} == expected
    assert all(layers[name].gradient.value > 0 for name in expected)
    assert (headroom.overflows, len(headroom.masks)) == ((), masks)

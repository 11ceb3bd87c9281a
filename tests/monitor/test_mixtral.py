"""The first promise, on a real model: the guard observes and never alters."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from support import assert_trained_alike, bits, source_of

import mlxnan

mixtral = pytest.importorskip("mlx_lm.models.mixtral")


class NoisyGate(nn.Module):
    def __init__(self, gate, schedule):
        super().__init__()
        self.gate, self.temperature = gate, lambda: schedule["temperature"]

    def __call__(self, x):
        logits = self.gate(x)
        return (logits + mx.random.gumbel(logits.shape)) / self.temperature()


def build(compile):
    mx.random.seed(0)
    args = mixtral.ModelArgs(
        "mixtral",
        vocab_size=32,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
    )
    model, optimizer, schedule, traces = mixtral.Model(args), optim.Adam(1e-2), {}, []
    for layer in model.layers:
        layer.block_sparse_moe.gate = NoisyGate(layer.block_sparse_moe.gate, schedule)
    state = [model.state, optimizer.state, mx.random.state]

    def loss_fn(tokens):
        return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")

    loss_and_grad = nn.value_and_grad(model, loss_fn)

    @partial(compile, inputs=state, outputs=state)
    def step(tokens, temperature):
        traces.append(tokens.shape)
        schedule["temperature"] = temperature
        loss, grads = loss_and_grad(tokens)
        optimizer.update(model, grads)
        return loss

    return step, state, traces


def train(step, steps):
    return [step(mx.random.randint(0, 32, (2, 9)), mx.array(0.9**i)) for i in range(steps)]


@pytest.mark.slow
def test_same_losses_weights_traces_and_random_stream_as_mx_compile():
    def run(compile):
        step, state, traces = build(compile)
        losses = train(step, 5)
        # The random state is copied, because the next run changes it in place.
        trained = [losses, *state[:2], mx.array(mx.random.state[0])]
        return trained, traces, mx.random.uniform().item()

    (guarded, *rest), (plain, *plain_rest) = run(mlxnan.compile), run(mx.compile)
    assert_trained_alike(guarded, plain, tolerance=1e-3)  # a tenth of one step of Adam
    assert rest == plain_rest


@pytest.mark.slow
def test_after_an_alarm_the_model_and_optimizer_hold_their_earlier_bits():
    step, state, _ = build(mlxnan.compile)
    train(step, 3)
    tokens = mx.random.randint(0, 32, (2, 9))
    before = bits(state)
    with pytest.raises(mlxnan.NonFiniteError) as caught:
        step(tokens, mx.array(0.0))
    report = caught.value.report
    assert bits(state) == before
    assert "/ self.temperature()" in source_of(report.origin)
    assert report.origin.module == "model.layers.0.block_sparse_moe.gate"
    assert report.nan.op == "softmax" and not report.unseen

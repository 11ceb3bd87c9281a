"""The training steps and the decoding loop that the benchmarks share. The llama needs mlx-lm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from timing import Work

Compile = Callable[..., Any]


def llama(layers: int = 4, hidden: int = 128) -> nn.Module:
    from mlx_lm.models.llama import Model, ModelArgs

    mx.random.seed(0)
    model = Model(ModelArgs("llama", hidden, layers, 2 * hidden, 4, 1e-5, vocab_size=512))
    mx.eval(model.parameters())
    return model


def next_token_loss(model: nn.Module, tokens: mx.array) -> mx.array:
    return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")


def adam_step(model: nn.Module, loss_fn: Callable[..., mx.array], compile: Compile) -> Any:
    """A function that takes a batch, runs one step and evaluates it, as a training loop does."""
    optimizer = optim.Adam(1e-4)
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state]

    @partial(compile, inputs=state, outputs=state)
    def step(*batch: mx.array) -> mx.array:
        loss, grads = nn.value_and_grad(model, partial(loss_fn, model))(*batch)
        optimizer.update(model, grads)
        return loss

    mx.eval(state)
    return lambda *batch: mx.eval(step(*batch), state)


def llama_training(compile: Compile, model: nn.Module | None = None) -> Work:
    step = adam_step(model or llama(), next_token_loss, compile)
    return partial(step, mx.random.randint(0, 512, (4, 65)))


def mlp_training(compile: Compile) -> Work:
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
    step = adam_step(model, lambda m, x, y: nn.losses.mse_loss(m(x), y), compile)
    return partial(step, mx.random.normal((16, 32)), mx.random.normal((16, 1)))


def wide_training(compile: Compile) -> Work:
    """Its state outweighs its activations, which is the worst case for holding inputs."""
    model = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1024))
    step = adam_step(model, lambda m, x: nn.losses.mse_loss(m(x), x), compile)
    return partial(step, mx.random.normal((1, 1024)))


def decoding(compile: Compile, layers: int = 8, length: int = 8192, width: int = 256) -> Work:
    """Attention over a KV cache of fixed size, which each call writes in place."""
    mx.random.seed(0)
    weights = [mx.random.normal((width, 3 * width)) / width for _ in range(layers)]
    cache = [[mx.zeros((length, width)), mx.zeros((length, width))] for _ in range(layers)]
    state = [cache, mx.array([0])]

    @partial(compile, inputs=state, outputs=state)
    def step(x: mx.array) -> mx.array:
        for weight, pair in zip(weights, cache, strict=True):
            query, *new = mx.split(x @ weight, 3, axis=-1)
            pair[:] = [
                mx.slice_update(old, row, state[1], (0,))
                for old, row in zip(pair, new, strict=True)
            ]
            x = x + mx.softmax(query @ pair[0].T, axis=-1) @ pair[1]
        state[1] = (state[1] + 1) % length
        return x

    x = mx.random.normal((1, width))
    mx.eval(weights, state, x)
    return lambda: mx.eval(step(x), state)

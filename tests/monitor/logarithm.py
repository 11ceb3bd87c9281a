"""A training step that takes the logarithm of its noisy batch."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

GOOD, BAD = mx.array([1.0, 4.0]), mx.array([1.0, -4.0])


def training(compile, **options):
    """The step, and the state that it captures. The optimizer's is still empty."""
    mx.random.seed(0)
    model, optimizer = nn.Linear(2, 1), optim.SGD(0.1, momentum=0.9)
    state = [model.state, optimizer.state, mx.random.state]
    loss_and_grad = nn.value_and_grad(model, lambda x: model(mx.log(x + mx.random.uniform())).sum())

    def step(x):
        loss, grads = loss_and_grad(x)
        optimizer.update(model, grads)
        return loss

    return compile(step, state, state, **options), state

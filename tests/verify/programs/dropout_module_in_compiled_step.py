"""The state of the step lacks mx.random.state, so nn.Dropout has one mask."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

mx.random.seed(0)
model, dropout, optimizer = nn.Linear(16, 1), nn.Dropout(0.5), optim.SGD(0.01)
state, before = [model.state, optimizer.state], model.weight


def loss_of(x):
    kept = dropout(x)  # ORIGIN hazard
    return (model(kept) - 1).square().mean()


@partial(mx.compile, inputs=state, outputs=state)
def step(x):
    loss, grads = nn.value_and_grad(model, loss_of)(x)
    optimizer.update(model, grads)
    return loss


for _ in range(12):
    mx.eval(step(mx.ones((1, 16))), state)
print("right" if (model.weight != before).all() else "wrong")

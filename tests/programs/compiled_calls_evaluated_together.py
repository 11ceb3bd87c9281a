"""A variance steps below zero in a compiled step. Four calls are evaluated together."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim


class Gauss(nn.Module):
    def __init__(self):
        super().__init__()
        self.variance = mx.array([0.5, 1.0])

    def __call__(self, x):
        return (mx.log(self.variance) + x * x / self.variance).sum()  # ORIGIN


model = nn.Sequential(nn.Identity(), Gauss())
optimizer = optim.SGD(learning_rate=0.2)
state = [model.state, optimizer.state]


@partial(mx.compile, inputs=state, outputs=state)
def step(x):
    loss, grads = nn.value_and_grad(model, model)(x)
    optimizer.update(model, grads)
    return loss


losses = [step(mx.array([0.01, 1.0])) for _ in range(4)]
print(mx.stack(losses).tolist())

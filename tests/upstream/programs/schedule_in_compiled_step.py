"""A polynomial decay runs past its last step inside a compiled training step."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim


def decay(step):
    progress = step / 4
    left = 1 - progress  # UPSTREAM
    return 0.01 * mx.sqrt(left)


mx.random.seed(0)
model, optimizer = nn.Linear(3, 1), optim.SGD(learning_rate=decay)
state = [model.state, optimizer.state]


@partial(mx.compile, inputs=state, outputs=state)
def step(x):
    loss, grads = nn.value_and_grad(model, lambda: model(x).square().mean())()
    optimizer.update(model, grads)
    return loss


for _ in range(8):
    loss = step(mx.ones((2, 3)))
    mx.eval(state)
print(loss.item())

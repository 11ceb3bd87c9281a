"""A polynomial schedule runs past its last step and takes a root of a negative number."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim


def schedule(step):
    remaining = 1 - step / 5
    return 0.01 * remaining**0.9  # ORIGIN


mx.random.seed(0)
model = nn.Linear(4, 1)
optimizer = optim.Lion(learning_rate=schedule)
x = mx.random.normal((8, 4))
for _ in range(8):
    loss, grads = nn.value_and_grad(model, lambda: mx.square(model(x)).mean())()
    optimizer.update(model, grads)
    mx.eval(model.parameters(), optimizer.state)
print(loss.item())

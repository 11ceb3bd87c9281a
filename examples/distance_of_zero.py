"""A finite loss with a NaN gradient: one example is in the batch twice, and sqrt(0) has no slope.

mlxnan bisect examples/distance_of_zero.py
python examples/distance_of_zero.py --fix     # a floor inside the square root
"""

import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

FIX = "--fix" in sys.argv
BATCH, WIDTH = 16, 8


def distances(points):
    squares = mx.square(points[:, None] - points[None]).sum(axis=-1) + mx.eye(BATCH)
    return mx.sqrt(mx.maximum(squares, 1e-12) if FIX else squares)


def loss_fn(x):
    """The embedding should keep the distances between the first two features."""
    return mx.square(distances(model(x)) - distances(x[:, :2])).mean()


mx.random.seed(0)
model, optimizer = nn.Linear(WIDTH, 2, bias=False), optim.SGD(learning_rate=0.1)
for step in range(1, 61):
    x = mx.random.normal((BATCH, WIDTH))
    if step == 30:
        x[11] = x[4]
    loss, grads = nn.value_and_grad(model, loss_fn)(x)
    optimizer.update(model, grads)
    mx.eval(loss, model.parameters(), optimizer.state)
    if step == 1 or step % 20 == 0:
        print(f"step {step:3}  loss {loss.item():.4f}")

"""A run that diverges: one reading is in the wrong unit, and the overflow comes steps later.

mlxnan bisect examples/unscaled_batch.py
python examples/unscaled_batch.py --fix     # clip the gradient
"""

import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

FIX = "--fix" in sys.argv


def loss_fn(readings, targets):
    return nn.losses.mse_loss(model(readings), targets)


mx.random.seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 1))
optimizer, truth = optim.SGD(learning_rate=0.02), mx.random.normal((6, 1))
for step in range(1, 61):
    readings = mx.random.normal((32, 6))
    targets = readings @ truth + 0.1 * mx.random.normal((32, 1))
    if step == 30:
        readings[11, 4] = 1013.0  # hectopascals, where the rest are standardised
    loss, grads = nn.value_and_grad(model, loss_fn)(readings, targets)
    if FIX:
        grads, _ = optim.clip_grad_norm(grads, 1.0)
    optimizer.update(model, grads)
    mx.eval(loss, model.parameters(), optimizer.state)
    if step == 1 or step % 20 == 0:
        print(f"step {step:3}  loss {loss.item():.4f}")

"""Healthy: the output counts the runs of a checkpointed block and shows the random stream."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.nn.utils import checkpoint

mx.random.seed(0)
block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm(4, track_running_stats=False), nn.Dropout(0.5))
optimizer = optim.Lion(learning_rate=0.01)
runs = []


def forward(x):
    runs.append(x.shape)
    return block(x)


def loss_fn(x):
    return mx.square(checkpoint(block, forward)(x) - x).mean()


for _ in range(3):
    loss, grads = nn.value_and_grad(block, loss_fn)(mx.random.normal((6, 4)))
    optimizer.update(block, grads)
    mx.eval(block.parameters(), optimizer.state)
    print(loss.item())
print(len(runs), mx.random.uniform().item())

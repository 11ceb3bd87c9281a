"""Dropout makes exact zeros, and a checkpointed block takes their square root."""

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.utils import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)
        self.drop = nn.Dropout(0.25)

    def __call__(self, x):
        energy = self.drop(mx.square(self.proj(x)) + 0.1)  # NAN
        return mx.sqrt(energy)  # ORIGIN backward


mx.random.seed(0)
block = Block()
x = mx.random.normal((4, 8))
loss, grads = nn.value_and_grad(block, lambda: checkpoint(block)(x).mean())()
print("loss", loss.item())
print(grads["proj"]["weight"].sum().item())

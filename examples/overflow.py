"""A residual stream that outgrows float16. Run it with `python examples/overflow.py`."""

import mlx.core as mx
import mlx.nn as nn

import mlxnan


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.wo = nn.RMSNorm(8), nn.Linear(8, 8)

    def __call__(self, x):
        return x + 20_000 * mx.abs(self.wo(self.norm(x)))


mx.random.seed(0)
model = nn.Sequential(*(Block() for _ in range(8)))
model.set_dtype(mx.float16)
encode = mlxnan.compile(model)
encode(mx.random.normal((4, 8), dtype=mx.float16))

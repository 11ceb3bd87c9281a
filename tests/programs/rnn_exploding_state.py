"""A float16 recurrence with no squashing grows until it overflows."""

import mlx.core as mx
import mlx.nn as nn


class Cell(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.recur = nn.Linear(width, width, bias=False)
        self.recur.weight = mx.full((width, width), 0.75)

    def __call__(self, h, x):
        carried = self.recur(h)  # ORIGIN
        return mx.maximum(carried + x, 0)


mx.random.seed(0)
cell = Cell(4)
cell.set_dtype(mx.float16)
h = mx.zeros((2, 4), dtype=mx.float16)
for x in mx.random.uniform(shape=(16, 2, 4)).astype(mx.float16):
    h = cell(h, x)
print(mx.softmax(h, axis=-1).tolist())  # NAN

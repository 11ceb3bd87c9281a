"""A weight that holds a NaN from the start."""

import mlx.core as mx
import mlx.nn as nn

model = nn.Sequential(nn.Linear(2, 2, bias=False))
model.layers[0].weight = mx.array([[1.0, float("nan")], [1.0, 2.0]])
print(model(mx.ones((1, 2))))

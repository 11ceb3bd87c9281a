"""A float16 overflow in one layer, which the next turns into NaN."""

import mlx.core as mx
import mlx.nn as nn

model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.RMSNorm(2))
model.layers[0].weight = mx.array([[256.0, 256.0], [1.0, 2.0]])
model.set_dtype(mx.float16)
mx.eval(model.parameters())
print(model(mx.array([[1, 2], [256, 256]], mx.float16)))

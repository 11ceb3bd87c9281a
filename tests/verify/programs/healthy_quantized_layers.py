"""Four bits are far from float32, and that is meant."""

import mlx.core as mx
import mlx.nn as nn

mx.random.seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
model.set_dtype(mx.float16)
x = mx.random.normal((4, 64)).astype(mx.float16)
before = model(x)
nn.quantize(model, bits=4)
scale = mx.abs(x).max() / 127
codes = mx.round(x / scale).astype(mx.int8)
print(mx.abs(model(codes * scale) - before).max().item())

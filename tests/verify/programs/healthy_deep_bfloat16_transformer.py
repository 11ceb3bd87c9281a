"""Rounding builds up through twelve layers, and flips some tokens."""

import mlx.core as mx
import mlx.nn as nn

mx.random.seed(0)
model = nn.TransformerEncoder(12, 32, 4, 64)
model.set_dtype(mx.bfloat16)
x = mx.random.normal((2, 24, 32)).astype(mx.bfloat16)
mask = nn.MultiHeadAttention.create_additive_causal_mask(24, mx.bfloat16)
print(model(x, mask).argmax(-1)[0].tolist())

"""A true overflow of ordinary logits."""

import mlx.core as mx

logits = mx.array([[1.0, 2.0], [95.0, 99.0]]) * 1.1
e = mx.exp(logits)
print((e / e.sum(-1, keepdims=True)).tolist())

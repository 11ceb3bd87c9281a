"""Healthy: blockwise softmax starts its running peak at -inf and evaluates every block."""

import mlx.core as mx

mx.random.seed(0)
scores = mx.where(mx.tri(6) > 0, mx.random.normal((6, 6)), -mx.inf).astype(mx.float16)
peak = mx.full((6, 1), -mx.inf, dtype=mx.float16)
total = mx.zeros((6, 1), dtype=mx.float16)
for block in mx.split(scores, 3, axis=1):
    new_peak = mx.maximum(peak, block.max(axis=1, keepdims=True))
    shifted = block - new_peak
    total = total * mx.exp(peak - new_peak) + mx.exp(shifted).sum(axis=1, keepdims=True)
    mx.eval(peak, shifted, total)
    peak = new_peak
print((peak + mx.log(total)).tolist())

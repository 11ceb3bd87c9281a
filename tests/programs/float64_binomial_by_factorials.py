"""Factorials past 170 overflow even float64."""

import mlx.core as mx

with mx.stream(mx.cpu):
    counts = mx.arange(1, 201).astype(mx.float64)
    factorial = mx.cumprod(counts)  # ORIGIN
    ways = factorial[199] / (factorial[179] * factorial[19])  # NAN
    print(ways.item())

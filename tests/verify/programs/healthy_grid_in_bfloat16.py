"""Neighbours of a fine grid merge, and no result minds."""

import mlx.core as mx

grid = mx.linspace(-1, 1, 2000).astype(mx.bfloat16)
print(mx.tanh(grid).mean().item(), (grid * grid).mean().item())
audio = (mx.sin(mx.arange(4000) * 0.05) * 30000).astype(mx.int16)
print(mx.abs(audio.astype(mx.float16) / 32768).mean().item())
lengths = mx.arange(1000, 1016).astype(mx.bfloat16)
print(mx.rsqrt(lengths).tolist())

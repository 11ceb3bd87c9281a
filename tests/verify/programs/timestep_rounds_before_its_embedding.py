"""A diffusion timestep is cast to the model's dtype before its sines are taken."""

import math

import mlx.core as mx

steps = mx.array([937, 12, 701, 455])
t = steps.astype(mx.bfloat16)  # ORIGIN
embedding = mx.sin(t[:, None] * mx.array([1.0, 0.125]))
print("right" if abs(embedding[0, 0].item() - math.sin(937)) < 0.05 else "wrong")

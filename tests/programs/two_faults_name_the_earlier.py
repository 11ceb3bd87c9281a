"""Two terms of a loss fail by themselves. Healing either one alone cures nothing."""

import mlx.core as mx

variance = mx.array([0.5, -0.01, 2.0])
cosine = mx.array([0.3, 0.9, 1.01])
spread = mx.sqrt(variance)  # ORIGIN
angle = mx.arccos(cosine)
loss = angle.mean() + spread.mean()
print(loss.item())

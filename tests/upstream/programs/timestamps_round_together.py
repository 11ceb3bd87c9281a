"""Timestamps in float64 become equal in float32."""

import mlx.core as mx
import numpy as np

t = mx.array(1.7e9 + np.arange(8) * 0.5)  # UPSTREAM
dt = t[1:] - t[:-1]
print((mx.ones(7) / dt).sum())

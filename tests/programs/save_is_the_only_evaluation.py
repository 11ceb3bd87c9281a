"""A conversion script folds a norm into a weight and never looks at the result."""

import mlx.core as mx
import numpy as np

weight = mx.ones((3, 2))
running_var = mx.array([0.5, 0.0, 2.0])
scale = mx.rsqrt(running_var)  # ORIGIN
mx.savez("folded.npz", weight=weight * scale[:, None])
print(np.load("folded.npz")["weight"].tolist())

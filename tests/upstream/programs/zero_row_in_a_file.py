"""One embedding in a file is all zeros, and is normalised."""

import mlx.core as mx
import numpy as np

table = np.ones((5, 3), np.float32)
table[2] = 0
np.savez("table.npz", vectors=table)
vectors = mx.load("table.npz")["vectors"]  # UPSTREAM
batch = vectors[mx.array([4, 2])]
print((batch / mx.linalg.norm(batch, axis=1, keepdims=True)).tolist())

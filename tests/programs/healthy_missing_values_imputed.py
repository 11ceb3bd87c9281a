"""Healthy: data with gaps is loaded, reshaped, cast and printed, then filled in before use."""

import mlx.core as mx
import numpy as np

np.save("survey.npy", np.array([1, np.nan, 3, 4, np.inf, 6], dtype=np.float32))
raw = mx.load("survey.npy").reshape(3, 2).T.astype(mx.float16)
print(raw)
mx.save_safetensors("survey.safetensors", {"answers": raw})
known = mx.isfinite(raw)
means = mx.where(known, raw, 0).sum(axis=1, keepdims=True) / known.sum(axis=1, keepdims=True)
print(mx.where(known, raw, means).tolist())

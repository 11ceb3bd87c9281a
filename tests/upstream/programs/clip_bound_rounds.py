"""The upper bound of a clip is 1 in float16."""

import mlx.core as mx

actions = mx.array([[0.3, -0.2], [1.0, 0.5]], dtype=mx.float16)
safe = mx.clip(actions, -1 + 1e-6, 1 - 1e-6)  # UPSTREAM
raw = mx.arctanh(safe.reshape(-1))
print((raw - raw.mean()).tolist())

"""The epsilon that should guard a silent channel is 0 in float16."""

import mlx.core as mx

x = mx.array([[1.0, 2.0], [3.0, 3.0]], mx.float16)
spread = x.max(-1) - x.min(-1)
spread = spread + 1e-10  # UPSTREAM
print(((x[:, 0] - x.min(-1)) / spread).tolist())

"""A warm-up that is longer than the series leaves nothing to average."""

import mlx.core as mx

series = mx.arange(20, dtype=mx.float32)
settled = series[50:]  # UPSTREAM
errors = mx.square(settled - 1)
print(errors.mean().item())

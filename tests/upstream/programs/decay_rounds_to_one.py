"""0.999 is 1 in bfloat16."""

import mlx.core as mx

beta = mx.array(0.999, dtype=mx.bfloat16)  # UPSTREAM
average = (1 - beta) * mx.ones(3, mx.bfloat16)
correction = 1 - beta**2
print((average / correction).tolist())

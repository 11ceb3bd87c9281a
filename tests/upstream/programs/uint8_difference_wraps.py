"""A difference of pixels wraps to a large number, whose exponential overflows."""

import mlx.core as mx

before = mx.array([10, 20, 30], mx.uint8)
after = mx.array([12, 18, 33], mx.uint8)
change = after - before  # UPSTREAM
mx.eval(change)
weights = mx.exp(change.astype(mx.float32) / 2)
print((weights / weights.sum()).tolist())

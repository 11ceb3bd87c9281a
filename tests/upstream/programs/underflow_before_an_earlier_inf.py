"""The origin is in an earlier evaluation too."""

import mlx.core as mx

p = mx.exp(-mx.square(mx.array([1.0, 20.0])))  # UPSTREAM
lp = mx.log(p)
mx.eval(lp, p)
print((p * lp).sum())

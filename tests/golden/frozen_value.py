"""A compiled function that keeps the first value of a Python variable."""

import mlx.core as mx

shift = 0.0


@mx.compile
def shifted_log(x):
    return mx.log(mx.stack([x, mx.array(shift)]).sum())


print(shifted_log(mx.array(1.0)), shifted_log(mx.array(2.0)))
shift = 5.0
print(shifted_log(mx.array(-1.0)))

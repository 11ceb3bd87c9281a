"""A count of examples in bfloat16, evaluated at each step, ends at 256."""

import mlx.core as mx

seen = mx.array(0, mx.bfloat16)
for _ in range(500):
    seen += 1  # ORIGIN
    mx.eval(seen)
print("right" if seen.item() == 500 else "wrong")

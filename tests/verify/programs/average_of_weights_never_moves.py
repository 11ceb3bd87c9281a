"""An exponential average in bfloat16 stays where it began."""

import mlx.core as mx

average, weights = mx.ones(8, mx.bfloat16), mx.full(8, 1.5, mx.bfloat16)
for _ in range(300):
    average = 0.999 * average + 0.001 * weights  # ORIGIN
    mx.eval(average)
print("right" if average[0].item() > 1.1 else "wrong")

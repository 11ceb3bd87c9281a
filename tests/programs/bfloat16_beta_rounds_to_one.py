"""0.999 is 1 in bfloat16, so the bias correction of a moving average is 0 / 0."""

import mlx.core as mx

beta = mx.array(0.999, dtype=mx.bfloat16)
average = mx.zeros(3, dtype=mx.bfloat16)
for step in range(1, 4):
    sample = mx.array([1.0, 2.0, 3.0], dtype=mx.bfloat16) * step
    average = beta * average + (1 - beta) * sample
    mx.eval(average)
corrected = average / (1 - beta**step)  # ORIGIN
print(corrected.tolist())

"""A library schedule takes a temperature to 0."""

import mlx.core as mx
import mlx.optimizers as optim

temp = optim.linear_schedule(1.0, 0.0, 10)
for i in range(8, 14):
    t = temp(mx.array(i))  # UPSTREAM
    print(mx.softmax(mx.array([1.0, 2.0]) / t))

"""No index names one of the bins."""

import mlx.core as mx

ids = mx.array([0, 0, 2, 2])
count = mx.zeros(3).at[ids].add(1.0)  # UPSTREAM
total = mx.zeros(3).at[ids].add(mx.array([1.0, 2, 3, 4]))
print(total / count)

"""`-=` changes an array under both of its names, so a later `/=` divides by zero."""

import mlx.core as mx

readings = mx.array([2.0, 5.0, 3.0])
baseline = mx.array([2.0, 4.0, 1.0])
change = readings
change -= baseline
change /= readings  # ORIGIN
change *= 100
print(change.tolist())

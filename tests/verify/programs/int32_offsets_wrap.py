"""The byte offset of a row passes 2**31."""

import mlx.core as mx

rows = mx.array([10, 70_000, 600_000])
offsets = rows * 4096  # ORIGIN
print("right" if min(offsets.tolist()) > 0 else "wrong")

"""Two float16 energies both overflow, and their difference is inf - inf."""

import mlx.core as mx

before = mx.array([10.0, 300.0, 20.0], dtype=mx.float16)
after = mx.array([12.0, 310.0, 18.0], dtype=mx.float16)
old_energy = before * before  # ORIGIN
new_energy = after * after
print((new_energy - old_energy).tolist())  # NAN

"""Audio samples are squared as int16."""

import mlx.core as mx
import numpy as np

pcm = mx.array(np.array([[10, -20, 30, 5], [200, -210, 190, 220]], dtype=np.int16))
power = pcm * pcm  # UPSTREAM
energy = power.astype(mx.float32).mean(axis=1)
print(mx.sqrt(energy).tolist())

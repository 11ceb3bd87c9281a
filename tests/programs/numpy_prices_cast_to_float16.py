"""The numpy data is finite, but house prices do not survive the cast to float16."""

import mlx.core as mx
import numpy as np

houses = np.array([[3, 250_000], [4, 410_000], [2, 60_000]], dtype=np.float32)
table = mx.array(houses)
table = table.astype(mx.float16)  # ORIGIN
centred = table - table.mean(axis=0)  # NAN
print(np.array(centred).tolist())

"""One row of a stored embedding holds Inf. Nothing fails until that token comes up."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

table = np.linspace(-1, 1, 40, dtype=np.float16).reshape(10, 4)
table[7, 1] = np.inf
np.savez("embedding.npz", weight=table)

weights = mx.load("embedding.npz")  # ORIGIN
model = nn.Sequential(nn.Embedding(10, 4), nn.LayerNorm(4))
model.layers[0].update({"weight": weights["weight"].astype(mx.float32)})
mx.eval(model.parameters())
for tokens in ([1, 2], [3, 9], [4, 7]):
    print(model(mx.array(tokens)).max(axis=-1).tolist())  # NAN

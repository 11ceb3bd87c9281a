"""A checkpoint holds one NaN, in the last layer's weight."""

import json
import struct

import mlx.core as mx
import mlx.nn as nn
import numpy as np

weight = np.ones((2, 4), dtype=np.float32)
weight[1, 2] = np.nan
entry = {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, weight.nbytes]}
header = json.dumps({"layers.2.weight": entry}).encode()
with open("model.safetensors", "wb") as file:
    file.write(struct.pack("<Q", len(header)) + header + weight.tobytes())

mx.random.seed(0)
model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
model.load_weights("model.safetensors", strict=False)  # ORIGIN
mx.eval(model.parameters())
print(model(mx.ones((1, 3))).tolist())

"""A token id past the end of the table."""

import mlx.core as mx
import mlx.nn as nn

model = nn.Sequential(nn.Embedding(4, 2))
print(model(mx.array([[0, 3], [4, 1]])).sum().item())

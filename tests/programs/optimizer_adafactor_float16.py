"""Adafactor's epsilon of 1e-30 is zero in float16, and unused embedding rows have no gradient."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

mx.random.seed(0)
model = nn.Embedding(6, 4)
model.set_dtype(mx.float16)
optimizer = optim.Adafactor()
tokens = mx.array([0, 1, 2])
_, grads = nn.value_and_grad(model, lambda: model(tokens).sum())()
optimizer.update(model, grads)  # ORIGIN
mx.eval(model.parameters(), optimizer.state)
print(model.weight.sum().item())

"""The first updates of a warm-up are lost, and so are those of the norm's gains."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

mx.random.seed(0)
model = nn.Sequential(nn.Embedding(20, 16), nn.RMSNorm(16), nn.Linear(16, 20))
model.set_dtype(mx.bfloat16)
optimizer = optim.Adam(optim.linear_schedule(1e-7, 2e-3, 40))
tokens = mx.random.randint(0, 20, (8, 12))


def loss_of():
    return nn.losses.cross_entropy(model(tokens), (tokens + 1) % 20, reduction="mean")


for _ in range(80):
    loss, grads = nn.value_and_grad(model, loss_of)()
    optimizer.update(model, grads)
    mx.eval(model.parameters(), optimizer.state)
print(loss.item() < 3)

"""With a small step size, no bfloat16 weight ever moves."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

mx.random.seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
model.set_dtype(mx.bfloat16)
optimizer = optim.AdamW(2e-6)
x = mx.random.normal((32, 8)).astype(mx.bfloat16)
losses = []
for _ in range(20):
    loss, grads = nn.value_and_grad(model, lambda: (model(x) - 1).square().mean())()
    optimizer.update(model, grads)  # ORIGIN
    mx.eval(model.parameters(), optimizer.state)
    losses.append(loss.item())
print("right" if losses[-1] < losses[0] else "wrong")

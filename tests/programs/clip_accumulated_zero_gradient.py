"""Accumulated gradients are rescaled to unit norm, but the margin is met and they are zero."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_flatten, tree_map

model = nn.Linear(2, 1)
model.update({"weight": mx.array([[3.0, 3.0]]), "bias": mx.zeros(1)})
optimizer = optim.SGD(learning_rate=0.1)


def hinge(x):
    return mx.maximum(1 - model(x), 0).mean()


total = tree_map(mx.zeros_like, model.parameters())
for x in mx.arange(1.0, 13.0).reshape(3, 2, 2):
    _, grads = nn.value_and_grad(model, hinge)(x)
    total = tree_map(mx.add, total, grads)
    mx.eval(total)
norm = mx.sqrt(sum(mx.square(g).sum() for _, g in tree_flatten(total)))
total = tree_map(lambda g: g / norm, total)  # ORIGIN
optimizer.update(model, total)
print(model.weight.tolist())

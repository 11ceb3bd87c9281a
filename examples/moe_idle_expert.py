"""A balance loss that is the entropy of the experts' loads, until one expert gets no token.

mlxnan bisect examples/moe_idle_expert.py
python examples/moe_idle_expert.py --fix     # a floor under the load
"""

import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

FIX = "--fix" in sys.argv
TOKENS, WIDTH, EXPERTS = 64, 8, 8


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.Linear(WIDTH, EXPERTS)  # one linear expert per column

    def __call__(self, x):
        scores = mx.softmax(self.router(x), axis=-1)
        gates = mx.where(scores == scores.max(axis=-1, keepdims=True), scores, 0)
        load = gates.sum(axis=0) / gates.sum()
        if FIX:
            load = mx.maximum(load, 1e-6)
        imbalance = (load * mx.log(load)).sum() + mx.log(EXPERTS)
        return (gates * self.experts(x)).sum(axis=-1), imbalance


def loss_fn(x):
    prediction, imbalance = model(x)
    return mx.square(prediction - mx.abs(x[:, 0])).mean() + 0.1 * imbalance


mx.random.seed(0)
model, optimizer = MixtureOfExperts(), optim.Adam(learning_rate=0.02)
for step in range(1, 201):
    loss, grads = nn.value_and_grad(model, loss_fn)(mx.random.normal((TOKENS, WIDTH)))
    optimizer.update(model, grads)
    mx.eval(loss, model.parameters(), optimizer.state)
    if step == 1 or step % 40 == 0:
        print(f"step {step:3}  loss {loss.item():.4f}")

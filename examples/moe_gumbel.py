"""A small mixture of experts whose router explores with float16 Gumbel noise.

About one draw in 33 million is -inf. That is harmless while the temperature is positive: the
expert is just not picked. Once the temperature has decayed to 0 in float16, -inf * 0 is NaN.

    mlxnan bisect examples/moe_gumbel.py
    python examples/moe_gumbel.py --fix     # a floor under the temperature
"""

import sys
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

TOKENS, WIDTH, EXPERTS = 1024, 8, 8
COLDEST = 1e-3 if "--fix" in sys.argv else 0


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(WIDTH, EXPERTS)

    def __call__(self, x, temperature):
        logits = self.score(x).astype(mx.float16)
        noise = mx.random.gumbel(logits.shape, dtype=mx.float16)
        jitter = mx.stop_gradient(noise * temperature)
        return mx.softmax(logits + jitter, axis=-1)


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = Router()
        self.experts = nn.Linear(WIDTH, EXPERTS)  # one linear expert per column

    def __call__(self, x, temperature):
        return (self.router(x, temperature) * self.experts(x)).sum(axis=-1)


mx.random.seed(87)  # one with which the wait for that draw is short
model = MixtureOfExperts()
optimizer = optim.SGD(learning_rate=0.5)
state = [model.state, optimizer.state, mx.random.state]
x = mx.random.normal((TOKENS, WIDTH))
y = mx.abs(x[:, 0])


def loss_fn(temperature):
    return mx.square(model(x, temperature) - y).mean()


@partial(mx.compile, inputs=state, outputs=state)
def step(temperature):
    loss, grads = nn.value_and_grad(model, loss_fn)(temperature)
    optimizer.update(model, grads)
    return loss


for i in range(1, 201):
    temperature = mx.array(max(0.8**i, COLDEST), dtype=mx.float16)
    loss = step(temperature)
    mx.eval(loss, state)
    if i % 20 == 0:
        print(f"step {i:3}  temperature {temperature.item():.1e}  loss {loss.item():.4f}")

"""A router that is right uncompiled and NaN compiled, through a fault of MLX.

It gives rarely used experts a bonus, which is annealed to nothing. Python numbers are printed
into a fused kernel's source, where -0.0 loses its sign: exp(-inf) becomes exp(+inf).

    mlxnan bisect examples/moe_compiled_router.py
    python examples/moe_compiled_router.py --fix     # an array in place of the Python number
"""

import math
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

FIX = "--fix" in sys.argv
TOKENS, WIDTH, EXPERTS = 64, 8, 4


@mx.compile
def router_bonus(uses, horizon):
    return mx.exp(uses / -horizon)


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.Linear(WIDTH, EXPERTS)  # one linear expert per column

    def __call__(self, x, bonus):
        gates = mx.softmax(self.router(x) + bonus, axis=-1)
        return (gates * self.experts(x)).sum(axis=-1), gates.mean(axis=0)


def loss_fn(x, bonus):
    prediction, load = model(x, bonus)
    return mx.square(prediction - mx.abs(x[:, 0])).mean(), load


mx.random.seed(0)
model, optimizer = MixtureOfExperts(), optim.SGD(learning_rate=0.3)
uses = mx.ones(EXPERTS)
for step in range(1, 101):
    horizon = 10.0 if step <= 50 else 0.0
    bonus = router_bonus(uses, mx.array(horizon) if FIX else horizon)
    (loss, load), grads = nn.value_and_grad(model, loss_fn)(
        mx.random.normal((TOKENS, WIDTH)), bonus
    )
    optimizer.update(model, grads)
    uses += load
    mx.eval(loss, uses, model.parameters(), optimizer.state)
    if step == 1 or step % 20 == 0:
        print(f"step {step:3}  loss {loss.item():.4f}")
if not FIX and math.isfinite(loss.item()):
    print(f"MLX {mx.__version__} does not have this fault on this device, so nothing failed.")

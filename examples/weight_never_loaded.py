"""A ported checkpoint spells one weight differently, and a lenient load leaves it at zero.

mlxnan bisect examples/weight_never_loaded.py
python examples/weight_never_loaded.py --fix     # rename it, and load strictly
"""

import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

FIX = "--fix" in sys.argv
WIDTH = 8


class FrozenBatchNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.std = mx.zeros(WIDTH), mx.zeros(WIDTH)
        self.freeze()

    def __call__(self, x):
        return (x - self.mean) / self.std


mx.random.seed(0)
model = nn.Sequential(FrozenBatchNorm(), nn.Linear(WIDTH, 1, bias=False))
checkpoint = {
    "layers.0.mean": mx.full(WIDTH, 3.0),
    "layers.0.stddev": mx.full(WIDTH, 2.0),
    "layers.1.weight": mx.random.normal((1, WIDTH)),
}
if FIX:
    checkpoint = {name.replace("stddev", "std"): weight for name, weight in checkpoint.items()}
model.load_weights(list(checkpoint.items()), strict=FIX)


def loss_fn(x):
    return mx.square(model(x)[:, 0] - (x[:, 0] - 3)).mean()


optimizer = optim.SGD(learning_rate=0.02)
for step in range(1, 61):
    loss, grads = nn.value_and_grad(model, loss_fn)(3 + 2 * mx.random.normal((32, WIDTH)))
    optimizer.update(model, grads)
    mx.eval(loss, model.parameters(), optimizer.state)
    if step == 1 or step % 20 == 0:
        print(f"step {step:3}  loss {loss.item():.4f}")

"""A confident discriminator's probability rounds to 1, under value_and_grad."""

import mlx.core as mx
import mlx.nn as nn


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(2, 1, bias=False)
        self.out.weight = mx.array([[9.0, 4.0]])

    def __call__(self, x):
        return mx.sigmoid(self.out(x))  # UPSTREAM


def loss_fn(model, fake):
    real = model(fake).squeeze(-1)
    rest = 1 - real
    return -mx.log(rest).mean()


model = Critic()
loss, grads = nn.value_and_grad(model, loss_fn)(model, mx.array([[0.1, 0.2], [2.0, 1.0]]))
print(loss.item())

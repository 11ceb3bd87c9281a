"""A compiled Adam step of a two-layer transformer, of several hundred ops.

With a place as its argument, it divides by -0.0 there. Eagerly that is harmless. In a fused CPU
kernel MLX prints the constant as the integer -0, so the sign is lost and the result overflows.
"""

import sys
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

PLACE = sys.argv[1] if len(sys.argv) > 1 else None


def vanishing(x):
    return mx.exp((mx.abs(x) + 1) / -0.0)


@mx.custom_function
def identity(x):
    return x


@identity.vjp
def identity_vjp(x, cotangent, output):
    return cotangent + vanishing(cotangent)


def maybe(place, x):
    if f"forward-{place}" == PLACE:
        return x + mx.stop_gradient(vanishing(x))
    return identity(x) if f"backward-{place}" == PLACE else x


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number = number
        self.norms = [nn.RMSNorm(8), nn.LayerNorm(8)]
        self.attention = nn.MultiHeadAttention(8, 2)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def __call__(self, x):
        h = self.norms[0](x)
        x = x + maybe(f"attention-{self.number}", self.attention(h, h, h))
        h = nn.silu(self.up(self.norms[1](x)))
        return x + self.down(maybe(f"mlp-{self.number}", h))


mx.random.seed(0)
model = nn.Sequential(nn.Embedding(11, 8), Block(0), Block(1), nn.Linear(8, 11))
optimizer = optim.Adam(1e-2)
optimizer.init(model.trainable_parameters())
state = [model.state, optimizer.state]
tokens = mx.random.randint(0, 11, (2, 6))
mx.eval(state, tokens)


def loss_fn(tokens):
    return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")


@partial(mx.compile, inputs=state, outputs=state)
def step(tokens):
    loss, grads = nn.value_and_grad(model, loss_fn)(tokens)
    optimizer.update(model, grads)
    return loss


if __name__ == "__main__":
    loss = step(tokens)
    mx.eval(loss, state)
    print(loss.item())

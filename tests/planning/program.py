"""A small transformer, with faults of float16 that are planted by name. As a program, it runs."""

import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

WIDTH = 32
TOKENS = [[3, 1, 4, 1, 5, 0], [9, 2, 6, 5, 0, 0]]


def linear():
    return nn.Linear(WIDTH, WIDTH, bias=False)  # older MLX adds a bias only in float32


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (linear() for _ in range(4))

    def __call__(self, x, bias):
        scores = self.q(x) @ self.k(x).swapaxes(1, 2)
        return self.o(mx.softmax(scores + bias, axis=-1) @ self.v(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.RMSNorm(WIDTH), Attention()
        self.up, self.down = linear(), linear()

    def __call__(self, x, bias):
        y = self.norm(x)
        return x + self.attention(y, bias) + self.down(nn.relu(self.up(y)))


def hidden(keep, dtype):
    return mx.where(keep, mx.zeros(keep.shape, dtype), -mx.inf)


class Net(nn.Module):
    def __init__(self, faults):
        super().__init__()
        self.faults = frozenset(faults)
        self.embed, self.layers = nn.Embedding(WIDTH, WIDTH), [Layer() for _ in range(3)]
        self.norm, self.head = nn.RMSNorm(WIDTH), linear()

    def __call__(self, tokens):
        x, keep = self.embed(tokens), (tokens != 0)[:, None]
        if "mask" in self.faults:
            bias = (1 - keep.astype(x.dtype)) * -1e9
        else:
            bias = hidden(keep, x.dtype)
        for layer in self.layers:
            x = layer(x, bias)
            if "stepwise" in self.faults:
                mx.eval(x)
        return self.head(self.norm(x))


def build(*faults, dtype=mx.float16):
    mx.random.seed(0)
    net = Net(faults)
    if "residual" in faults:
        net.layers[1].up.weight *= 30
        net.layers[1].down.weight *= 3e4
    if "scores" in faults:
        net.layers[0].attention.q.weight *= 500
        net.layers[0].attention.k.weight *= 500
    net.set_dtype(mx.float16)
    if "quantized" in faults:
        nn.quantize(net, 32, 8, class_predicate=lambda _, m: isinstance(m, nn.Linear))
    net.set_dtype(dtype)
    mx.eval(net.parameters())
    return net


def train(net, steps=3, compile=lambda step, **state: step):
    optimizer = optim.Adam(1e-3)
    state = [net.state, optimizer.state]

    def loss_of(tokens):
        return nn.losses.cross_entropy(net(tokens).astype(mx.float32), tokens, reduction="mean")

    def step(tokens):
        loss, gradients = nn.value_and_grad(net, loss_of)(tokens)
        optimizer.update(net, gradients)
        return loss

    step = compile(step, inputs=state, outputs=state)
    for _ in range(steps):
        mx.eval(loss := step(mx.array(TOKENS)), state)
    return loss, optimizer


if __name__ == "__main__":
    with open("runs", "a") as runs:
        runs.write("*")
    net = build(*sys.argv[1:])
    if "train" in sys.argv:
        print(train(net, steps=1, compile=mx.compile)[0].item())
        net.save_weights("weights.safetensors")
    else:
        print(net(mx.array(TOKENS)).sum().item())

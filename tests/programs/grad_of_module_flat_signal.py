"""A module is passed straight to `mx.grad`. One clip is silent, so its spread is zero."""

import mlx.core as mx
import mlx.nn as nn


class Pool(nn.Module):
    def __call__(self, frames):
        spread = mx.std(frames, axis=1)  # ORIGIN backward
        return mx.concatenate([frames.mean(axis=1), spread], axis=-1)


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 6, bias=False)
        self.pool = Pool()
        self.head = nn.Linear(12, 1)

    def __call__(self, clips):
        return self.head(self.pool(self.encoder(clips)))


def loss_fn(params, clips):
    model.update(params)
    return mx.square(model(clips) - 1).mean()


mx.random.seed(0)
model = Speaker()
clips = mx.random.normal((3, 10, 4))
clips[1] = 0
grads = mx.grad(loss_fn)(model, clips)
print(grads["encoder"]["weight"].sum().item())

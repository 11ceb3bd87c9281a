"""A label names a banned token, so the loss is +inf although no NaN is ever made."""

import mlx.core as mx
import mlx.nn as nn

mx.random.seed(0)
head = nn.Linear(4, 5)
banned = mx.array([0.0, 0.0, 0.0, -mx.inf, 0.0])


def loss_fn(x, labels):
    logits = head(x) + banned
    return nn.losses.cross_entropy(logits, labels, reduction="mean")  # ORIGIN


for labels in ([0, 1, 4], [2, 3, 0]):
    loss, grads = nn.value_and_grad(head, loss_fn)(mx.random.normal((3, 4)), mx.array(labels))
    print(loss.item())

"""Healthy: -inf pads a max-pool and masks fused attention, forward and backward."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

mx.random.seed(0)
mask = mx.array(np.triu(np.full((4, 4), -np.inf, dtype=np.float32), k=1))
mask = mask + 0.1 * (mx.arange(4) - mx.arange(4)[:, None])
print(mask[0].tolist())


def loss_fn(x):
    turned = mx.fast.rope(x, 8, traditional=False, base=10000.0, scale=1.0, offset=0)
    out = mx.fast.scaled_dot_product_attention(turned, turned, x, scale=0.35, mask=mask)
    return nn.MaxPool1d(3, stride=1, padding=1)(out[0]).mean()


loss, grad = mx.value_and_grad(loss_fn)(mx.random.normal((1, 2, 4, 8)))
print(loss.item(), mx.abs(grad).sum().item())

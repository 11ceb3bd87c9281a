"""Sigmoid routing, with the top two weights renormalised in float16.

The sigmoids of one outlying token all round to 0, and so does the epsilon that should save it.

    mlxnan bisect examples/moe_top_k_float16.py
    python examples/moe_top_k_float16.py --fix     # the router's scores in float32
"""

import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

FIX = "--fix" in sys.argv
VOCABULARY, WIDTH, EXPERTS, TOP, OUTLIER = 32, 8, 4, 2, 31


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.norm = nn.Linear(WIDTH, EXPERTS, bias=False), nn.RMSNorm(WIDTH)
        self.experts = [nn.Linear(WIDTH, VOCABULARY, bias=False) for _ in range(EXPERTS)]

    def __call__(self, x):
        logits = self.router(x)
        scores = mx.sigmoid(logits.astype(mx.float32) if FIX else logits)
        chosen = mx.stop_gradient(mx.argpartition(-scores, TOP - 1, axis=-1)[..., :TOP])
        weights = mx.take_along_axis(scores, chosen, axis=-1)
        weights = weights / (weights.sum(axis=-1, keepdims=True) + 1e-20)
        outputs = mx.stack([expert(self.norm(x)) for expert in self.experts], axis=-2)
        outputs = mx.take_along_axis(outputs, chosen[..., None], axis=-2)
        return (weights[..., None].astype(x.dtype) * outputs).sum(axis=-2)


def loss_fn(tokens):
    logits = model(tokens).astype(mx.float32)
    return nn.losses.cross_entropy(logits, (tokens + 1) % VOCABULARY, reduction="mean")


mx.random.seed(0)
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), MixtureOfExperts())
# As in trained models, one token has a huge activation. Every expert scores that feature low.
model.layers[0].weight[OUTLIER, 0] = 60
model.layers[1].router.weight[:, 0] = -0.5
model.set_dtype(mx.float16)
optimizer = optim.SGD(learning_rate=0.3)
for step in range(1, 101):
    tokens = mx.random.randint(0, OUTLIER, (4, 16))
    if step == 30:
        tokens[2, 11] = OUTLIER
    loss, grads = nn.value_and_grad(model, loss_fn)(tokens)
    optimizer.update(model, grads)
    mx.eval(loss, model.parameters(), optimizer.state)
    if step == 1 or step % 20 == 0:
        print(f"step {step:3}  loss {loss.item():.4f}")

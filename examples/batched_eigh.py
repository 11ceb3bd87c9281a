"""One matrix of a batched eigendecomposition that fails only in company.

Covariances are scaled to fit float16 by the largest entry of the whole batch. Beside a very
loud recording, that of a very quiet one rounds to zero. Each is fine on its own.

    mlxnan bisect examples/batched_eigh.py
    python examples/batched_eigh.py --fix     # a scale for each matrix
"""

import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

FIX = "--fix" in sys.argv
BATCH, SAMPLES, CHANNELS = 16, 64, 3


def log_spectrum(signals):
    covariances = signals.swapaxes(1, 2) @ signals / SAMPLES
    scale = covariances.max(axis=(1, 2) if FIX else None, keepdims=True)
    stored = (covariances / scale).astype(mx.float16)
    values, _ = mx.linalg.eigh(stored.astype(mx.float32), stream=mx.cpu)
    logs = mx.log(values)
    return logs - logs.mean(axis=1, keepdims=True)


def recordings(step):
    """In class 1, the last channel is weaker than the others."""
    labels = mx.random.randint(0, 2, (BATCH,))
    signals = mx.random.normal((BATCH, SAMPLES, CHANNELS))
    signals[:, :, -1] *= 1 - 0.5 * labels[:, None]
    if step % 10 == 0:
        signals[3] *= 0.01
    if step % 25 == 0:
        signals[12] *= 100
    return signals, labels


def loss_fn(features, labels):
    return nn.losses.cross_entropy(model(features), labels, reduction="mean")


mx.random.seed(0)
model, optimizer = nn.Linear(CHANNELS, 2), optim.SGD(learning_rate=0.5)
for step in range(1, 101):
    signals, labels = recordings(step)
    loss, grads = nn.value_and_grad(model, loss_fn)(log_spectrum(signals), labels)
    optimizer.update(model, grads)
    mx.eval(loss, model.parameters(), optimizer.state)
    if step == 1 or step % 20 == 0:
        print(f"step {step:3}  loss {loss.item():.4f}")

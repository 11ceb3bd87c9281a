"""A sweep catches everything and exits with status 0."""

import sys

import mlx.core as mx


def trial(correlation):
    z = mx.arctanh(mx.array(correlation))  # ORIGIN
    return z.mean().item()


scores = []
for correlation in ([0.1, 0.5], [0.3, 1.2], [0.2, 0.4]):
    try:
        scores.append(trial(correlation))
    except BaseException:
        scores.append(None)
print(scores)
sys.exit(0)

"""A shapeless trace divides by the length of its first batch."""

from functools import partial

import mlx.core as mx


@partial(mx.compile, shapeless=True)
def average(x):
    total = x.sum(0)
    return total / x.shape[0]  # ORIGIN hazard


means = [average(mx.ones((n, 3)))[0].item() for n in (4, 4, 4, 4, 4, 7)]
print("right" if set(means) == {1.0} else "wrong")

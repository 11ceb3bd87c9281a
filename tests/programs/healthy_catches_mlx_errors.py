"""Healthy: the program relies on the errors that MLX raises, and on the types it returns."""

import copy
import pickle

import mlx.core as mx

x = mx.array([[1.0, -mx.inf], [3.0, 4.0]])
attempts = [
    lambda: x @ mx.ones(3),
    lambda: x.item(),
    lambda: x + "text",
    lambda: mx.grad(lambda x: x * 2)(x),
    lambda: mx.compile(lambda x: x if x.sum() > 0 else -x)(x),
]
for attempt in attempts:
    try:
        attempt()
    except (TypeError, ValueError) as error:
        print(type(error).__name__, error)
print(type(x + 1) is mx.array, x == "text", f"{x[1, 0]:.2f}")
print((copy.deepcopy(x) + 1).tolist(), (pickle.loads(pickle.dumps(x)) + 1).tolist())

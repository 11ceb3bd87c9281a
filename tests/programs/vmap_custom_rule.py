"""The batching rule of a safe normalisation forgets the epsilon."""

import mlx.core as mx


@mx.custom_function
def share(counts):
    return counts / (counts.sum() + 1e-6)


@share.vmap
def share_vmap(counts, axis):
    totals = counts.sum(axis=-1, keepdims=True)
    return counts / totals, axis  # ORIGIN


counts = mx.array([[1.0, 3.0], [0.0, 0.0], [2.0, 2.0]])
print(share(counts[1]).tolist())
print(mx.vmap(share)(counts).tolist())

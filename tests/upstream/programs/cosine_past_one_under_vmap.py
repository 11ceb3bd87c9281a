"""The cosine of a vector with itself rounds past 1, under vmap over the second axis."""

import mlx.core as mx


def cosine(u, v):
    return (u * v).sum() / (mx.linalg.norm(u) * mx.linalg.norm(v))  # UPSTREAM


mx.random.seed(0)
vectors = mx.random.normal((5, 40))
similar = mx.vmap(cosine, in_axes=(1, 1))(vectors, vectors * 3)
print(mx.arccos(similar).sum().item())

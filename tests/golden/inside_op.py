"""A float16 norm that overflows inside, although its value fits."""

import mlx.core as mx

print(mx.linalg.norm(mx.full((4,), 256, mx.float16)))

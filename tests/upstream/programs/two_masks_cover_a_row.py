"""A causal mask and left padding together leave a query no key."""

import mlx.core as mx

causal = mx.where(mx.arange(4)[:, None] >= mx.arange(4), 0.0, -mx.inf)
pad = mx.where(mx.arange(4) >= 2, 0.0, -mx.inf)
both = causal + pad  # UPSTREAM
print(mx.softmax(mx.ones((2, 4, 4)) + both, axis=-1))

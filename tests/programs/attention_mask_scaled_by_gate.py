"""A written -inf mask is multiplied by a per-head gate, and one gate is zero."""

import mlx.core as mx

mx.random.seed(0)
q, k, v = mx.random.normal((3, 1, 2, 4, 8))
causal = mx.triu(mx.full((4, 4), -mx.inf), k=1)
mx.eval(causal)
is_causal = mx.array([1.0, 0.0]).reshape(2, 1, 1)
mask = is_causal * causal  # ORIGIN
out = mx.fast.scaled_dot_product_attention(q, k, v, scale=8**-0.5, mask=mask)
print(out.mean().item())

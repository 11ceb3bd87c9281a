"""The table of rotary periods starts at zero, so the first pair turns infinitely fast."""

import mlx.core as mx

mx.random.seed(0)
q, k, v = mx.random.normal((3, 1, 2, 5, 8))
periods = 100.0 * mx.arange(4)
options = {"traditional": False, "base": None, "scale": 1.0, "offset": 0, "freqs": periods}
q = mx.fast.rope(q, 8, **options)  # ORIGIN
k = mx.fast.rope(k, 8, **options)
out = mx.fast.scaled_dot_product_attention(q, k, v, scale=8**-0.5, mask="causal")
print(out.mean().item())

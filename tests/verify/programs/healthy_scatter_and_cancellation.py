"""An unordered sum, and sums that cancel to nearly 0, in float16."""

import mlx.core as mx

mx.random.seed(0)
values = mx.random.normal((600,)).astype(mx.float16)
bins = mx.zeros(12, mx.float16).at[mx.random.randint(0, 12, (600,))].add(values)
centred = values - values.mean()
print(bins.size, abs(centred.sum().item()) < 1, abs(mx.cumsum(centred)[-1].item()) < 1)
print(mx.exp(mx.array(-30, mx.float16)).item(), (bins + 1e-6).argmax().item())

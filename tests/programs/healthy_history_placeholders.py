"""Healthy: NaN marks the epochs that have not run. No op computes one."""

import mlx.core as mx

history = mx.full((5,), mx.nan)
mx.eval(history)
for epoch in range(3):
    history[epoch] = mx.exp(mx.array(-0.5 * epoch))
    seen = ~mx.isnan(history)
    print((mx.where(seen, history, 0).sum() / seen.sum()).item())
print(history[:3].tolist())

"""Each mask selects something, but the two have nothing in common."""

import mlx.core as mx

tokens = mx.array([[5, 6, 7, 0, 0], [3, 4, 5, 6, 7]])
real = tokens != 0
answer = mx.arange(5) >= 3
scored = real & answer  # UPSTREAM
losses = mx.ones((2, 5))
print(((losses * scored).sum(1) / scored.sum(1)).tolist())

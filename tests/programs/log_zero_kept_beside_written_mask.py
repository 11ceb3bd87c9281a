"""One array holds a written -inf and a log(0) for many evaluations. Only the log(0) matters."""

import mlx.core as mx

counts = mx.array([4.0, 1.0, 0.0, 3.0])
scores = mx.log(counts)  # ORIGIN
scores[0] = -mx.inf
for _ in range(30):
    scores = scores - mx.logsumexp(scores)
    mx.eval(scores)
allowed = scores[1:]
print((mx.exp(allowed) * allowed).sum().item())  # NAN

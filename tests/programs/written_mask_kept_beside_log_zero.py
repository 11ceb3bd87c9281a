"""One array holds a log(0) and a written -inf for many evaluations. Only the mask matters."""

import mlx.core as mx

counts = mx.array([4.0, 1.0, 0.0, 3.0])
scores = mx.log(counts)
scores[0] = -mx.inf
for _ in range(30):
    scores = scores - mx.logsumexp(scores)
    mx.eval(scores)
first_two = scores[:2]
entropy = -(mx.exp(first_two) * first_two).sum()  # ORIGIN
print(entropy.item())

"""Healthy: dead beams score -inf, through sorting, gathering and async evaluation."""

import mlx.core as mx

mx.random.seed(0)
table = mx.random.normal((4, 4))
table[:, 0] = float("-inf")
table[:, 1] -= mx.inf
scores = mx.array([0.0, -mx.inf, -mx.inf])
tokens = mx.zeros(3, dtype=mx.int32)
for length in range(1, 4):
    logits = table[tokens] / 0.7
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    candidates = (scores[:, None] + logprobs).flatten()
    costs = -candidates
    keep = mx.argsort(costs)[:3]
    previous, scores, tokens = scores, candidates[keep], keep % 4
    mx.async_eval(scores, tokens, costs)
    print((previous / length).tolist())

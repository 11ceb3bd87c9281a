"""A product of probabilities underflows in one evaluation, and is normalised long after."""

import mlx.core as mx

mx.random.seed(0)
probabilities = mx.random.uniform(0.01, 0.1, (3, 60))
likelihood = mx.prod(probabilities, axis=1)  # UPSTREAM
mx.eval(likelihood)
prior = mx.ones(3) / 3
for _ in range(40):
    prior = 0.9 * prior + 0.1 / 3
    mx.eval(prior)
joint = likelihood * prior
print((joint / joint.sum()).tolist())

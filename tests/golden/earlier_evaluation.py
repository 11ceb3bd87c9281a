"""A log of zero that becomes NaN one evaluation later."""

import mlx.core as mx

probabilities = mx.array([0.0, 1.0])
logs = mx.log(probabilities)
mx.eval(logs)
print((probabilities * logs).sum().item())

"""The gradient of a batched loss flows through the branch that `where` did not take."""

import mlx.core as mx


def utility(weights, basket):
    wealth = (weights * basket).sum()
    gain = wealth**0.5  # ORIGIN backward
    return mx.where(wealth > 0, gain, 2 * wealth)


def objective(weights, baskets):
    return -mx.vmap(utility, in_axes=(None, 0))(weights, baskets).mean()


baskets = mx.array([[1.0, 2.0], [-3.0, 1.0], [0.5, 0.5]])
loss, grad = mx.value_and_grad(objective)(mx.ones(2), baskets)
print("loss", loss.item())
print(grad.tolist())

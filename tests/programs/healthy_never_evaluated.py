"""Healthy: a bad metric and an unwanted gradient are built and never evaluated."""

import mlx.core as mx


def loss_fn(params):
    fit = mx.square(params["w"] - 1).sum()
    ratio = params["w"] / params["w"].sum()
    return fit + mx.sqrt(params["frozen"]).sum(), {"fit": fit, "ratio": ratio}


params = {"w": mx.zeros(3), "frozen": mx.zeros(2)}
for _ in range(3):
    (loss, metrics), grads = mx.value_and_grad(loss_fn)(params)
    params["w"] = params["w"] - 0.1 * grads["w"]
    mx.eval(params)
    print(loss.item(), metrics["fit"].item())

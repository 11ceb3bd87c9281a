"""The loss prints its finite intermediates, which evaluates them in the middle of `grad`."""

import mlx.core as mx


def loss_fn(w):
    error = w * mx.array([1.0, 2.0]) - mx.array([2.0, 4.0])
    print("error", error)
    rmse = mx.sqrt(mx.square(error).mean())  # ORIGIN backward
    print("rmse", rmse.item())
    return 0.5 * rmse + 0.01 * w


print(mx.grad(loss_fn)(mx.array(3.0)).item())
print(mx.grad(loss_fn)(mx.array(2.0)).item())

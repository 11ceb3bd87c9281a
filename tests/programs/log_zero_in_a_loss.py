"""-inf from log(0) is harmless in a table, and a fault once it is the loss."""

import mlx.core as mx

log_prior = mx.log(mx.array([0.5, 0.0, 0.5]))  # ORIGIN
mx.eval(log_prior)


def loss_fn(bias, label):
    return -(log_prior + bias)[label]


for label in (0, 2, 1):
    loss, grad = mx.value_and_grad(loss_fn)(mx.zeros(3), label)
    mx.eval(loss, grad)
    print(loss.item())

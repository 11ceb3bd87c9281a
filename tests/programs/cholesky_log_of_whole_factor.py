"""A log-determinant takes the log of the whole factor and masks it by multiplying."""

import mlx.core as mx

covariance = mx.array([[4.0, 1.0, 0.5], [1.0, 3.0, 0.8], [0.5, 0.8, 2.0]])
factor = mx.linalg.cholesky(covariance, stream=mx.cpu)
logs = mx.log(factor)  # ORIGIN
log_det = 2 * (logs * mx.eye(3)).sum()  # NAN
print(log_det.item())

"""A hand-written tangent of softplus overflows although softplus itself does not."""

import mlx.core as mx


@mx.custom_function
def softplus(x):
    return mx.logaddexp(x, 0.0)


@softplus.jvp
def softplus_jvp(x, tangent):
    grown = mx.exp(x)  # ORIGIN
    return tangent * grown / (1 + grown)  # NAN


x = mx.array([-2.0, 0.5, 120.0])
(value,), (slope,) = mx.jvp(softplus, [x], [mx.ones(3)])
print(value.tolist())
print(slope.tolist())

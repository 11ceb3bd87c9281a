"""A NaN that the program's own gradient rule makes."""

import mlx.core as mx


@mx.custom_function
def double(x):
    return 2 * x


@double.vjp
def rule(x, cotangent, output):
    return cotangent * mx.log(x)


print(mx.grad(lambda x: double(x).sum())(mx.array([1.0, -1.0])))

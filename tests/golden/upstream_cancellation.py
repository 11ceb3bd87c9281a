import mlx.core as mx

x = mx.array([[1.0, 2.0], [4097.0, 4097.5]])
variance = mx.square(x).mean(axis=1) - mx.square(x.mean(axis=1))
print(mx.rsqrt(variance).tolist())

"""A float16 conv net is fed depth in millimetres. The second convolution overflows."""

import mlx.core as mx
import mlx.nn as nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 4, 3, padding=1)
        self.pool = nn.MaxPool2d(2)
        self.body = nn.Conv2d(4, 4, 3)
        self.norm = nn.GroupNorm(2, 4)

    def __call__(self, x):
        x = self.pool(self.stem(x))
        x = self.body(x)  # ORIGIN
        return self.norm(x).mean(axis=(1, 2))  # NAN


mx.random.seed(0)
net = Net()
net.apply(lambda weight: mx.abs(3 * weight).astype(mx.float16))
depth = mx.random.uniform(2000, 4000, (1, 8, 8, 1)).astype(mx.float16)
print(net(depth).tolist())

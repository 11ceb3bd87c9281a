"""Each function is right for its own calls, which are evaluated later."""

import mlx.core as mx

x, outputs = mx.arange(4.0), []
for shift in (1.0, 2.0, 3.0):
    moved = mx.compile(lambda x: x + shift)  # noqa: B023
    outputs += [moved(x), moved(x), moved(x)]
print(mx.stack(outputs).sum().item())

"""The random state is captured, a key is fixed on purpose, and a table is cached."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn

mx.random.seed(0)
dropout, tables = nn.Dropout(0.5), {}


@partial(mx.compile, inputs=mx.random.state, outputs=mx.random.state)
def forward(x):
    if "ramp" not in tables:
        tables["ramp"] = mx.arange(8.0)
    projection = mx.random.normal((8, 8), key=mx.random.key(7))
    return dropout(x @ projection) @ tables["ramp"]


print([forward(mx.ones(8)).item() for _ in range(5)], mx.random.uniform().item())

"""One bad warm-up batch spoils the running statistics, which matter only at test time."""

import mlx.core as mx
import mlx.nn as nn

mx.random.seed(0)
model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm(4), nn.Linear(4, 1))
for step in range(5):
    amounts = mx.random.uniform(1, 50, (8, 3))
    if step == 2:
        amounts[5, 1] = -20.0  # a refund
    features = mx.log1p(amounts)  # ORIGIN
    model(features)
model.eval()
print(model(mx.ones((2, 3))).tolist())

"""A Python number is lowered after 40 calls, and the trace keeps the old one."""

import mlx.core as mx

settings = {"temperature": 1.0}


@mx.compile
def probabilities(logits):
    scaled = logits / settings["temperature"]  # ORIGIN hazard
    return mx.softmax(scaled)


for step in range(60):
    settings["temperature"] = 1.0 if step < 40 else 0.1
    top = probabilities(mx.array([1.0, 2.0, 3.0])).max().item()
print("right" if top > 0.99 else "wrong")

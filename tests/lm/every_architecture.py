"""A program that generates with each tiny model, greedily and by sampling."""

import mlx.core as mx
import tiny
from mlx_lm.generate import generate_step
from mlx_lm.sample_utils import make_sampler

for architecture in tiny.ARCHITECTURES:
    model = tiny.build(architecture)
    for length, sampler in ((40, None), (2, make_sampler(0.9, top_p=0.8))):
        steps = generate_step(mx.arange(length), model, max_tokens=3, sampler=sampler)
        print(architecture, [token for token, _ in steps])

"""A float32 mask of -1e30 is cast to the dtype of the scores, and one query has no key."""

import mlx.core as mx


def bias_for(lengths):
    hidden = mx.arange(4) >= lengths[:, None]
    return hidden * -1e30  # UPSTREAM


scores = mx.ones((2, 4), mx.float16)
bias = bias_for(mx.array([3, 0]))
print(mx.softmax(scores + bias.astype(scores.dtype), axis=-1).tolist())

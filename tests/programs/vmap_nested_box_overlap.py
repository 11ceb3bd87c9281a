"""Pairwise overlap of boxes, where both lists are padded with an empty box."""

import mlx.core as mx


def area(box):
    return (box[2] - box[0]) * (box[3] - box[1])


def overlap(a, b):
    sides = mx.minimum(a[2:], b[2:]) - mx.maximum(a[:2], b[:2])
    shared = mx.maximum(sides, 0).prod()
    union = area(a) + area(b) - shared
    return shared / union  # ORIGIN


found = mx.array([[0.0, 0, 2, 2], [1, 1, 3, 3], [0, 0, 0, 0]])
truth = mx.array([[0.0, 0, 2, 3], [0, 0, 0, 0]])
table = mx.vmap(mx.vmap(overlap, in_axes=(None, 0)), in_axes=(0, None))
print(table(found, truth).tolist())

"""Batches come from a generator as dataclasses. One session has a constant reading."""

from dataclasses import dataclass

import mlx.core as mx


@dataclass
class Batch:
    values: mx.array

    def __post_init__(self):
        low, high = self.values.min(), self.values.max()
        self.values = (self.values - low) / (high - low)  # ORIGIN


def batches(sessions):
    for session in sessions:
        yield Batch(session)


sessions = mx.array([[1.0, 2.0, 4.0], [3.0, 1.0, 0.0], [7.0, 7.0, 7.0], [0.0, 5.0, 1.0]])
total = 0.0
for batch in batches(sessions):
    first, *_, last = batch.values
    total += float(last - first)
print(total)

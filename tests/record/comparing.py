"""Compares arrays bit for bit, and replays each evaluation as it happens."""

from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxnan.graph import trees
from mlxnan.graph.nodes import walk
from mlxnan.graph.replay import replay
from mlxnan.guard.verdict import complete

ROOT = Path(__file__).parents[2]  # where a new Python finds mlxnan, installed or not
# The tests were written for this release. Older ones lack some ops and some kinds of index.
MLX_IS_OLDER = tuple(map(int, mx.__version__.split(".")[:3])) < (0, 32, 5)


def bits(tree):
    """The dtype, shape and bytes of each array in a tree."""
    return [
        (str(array.dtype), array.shape, np.array(array.flatten().view(mx.uint8)).tobytes())
        for array in trees.arrays(tree)
    ]


class Replayer:
    """A listener that keeps what the real run and the replay gave, and none of the record."""

    def __init__(self):
        self.clear()

    def clear(self):
        self.real, self.replayed, self.results = [], [], []
        self.ops, self.sources = set(), set()

    def __call__(self, window):
        complete(window.graph)
        self.ops |= {node.op for node in walk(window.graph.nodes)}
        self.sources |= {held.source for held in window.graph.inputs.values()}
        self.results += bits([value.held.array for value in window.values if value.is_result])
        self.real += bits([value.held.array for value in window.values])
        self.replayed += bits(replay(window.graph, [value.var for value in window.values]))

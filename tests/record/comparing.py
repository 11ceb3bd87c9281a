"""Compares arrays bit for bit, and replays each evaluation as it happens."""

import ctypes
from pathlib import Path

import mlx.core as mx
from support import bytes_of

from mlxnan.diagnose.preparation import add_missing_traces
from mlxnan.graph import trees
from mlxnan.graph.walk import walk
from mlxnan.replay.interpreter import replay

ROOT = Path(__file__).parents[2]  # where a new Python finds mlxnan, installed or not
# The tests were written for this release. Older ones lack some ops and some kinds of index.
MLX_IS_OLDER = tuple(map(int, mx.__version__.split(".")[:3])) < (0, 32, 5)
_NO_FUSE = 2  # of MLX's C++ `CompileMode`, which Python cannot set


def stop_fusing():
    """MLX still traces, simplifies and caches, but builds no kernel. False if it cannot."""
    library = ctypes.CDLL(mx.__file__)
    set_mode = getattr(library, "_ZN3mlx4core16set_compile_modeENS0_11CompileModeE", None)
    if set_mode is not None:
        set_mode(_NO_FUSE)
    return set_mode is not None


def bits(tree):
    """The dtype, shape and bytes of each array in a tree."""
    return [(str(array.dtype), array.shape, bytes_of(array)) for array in trees.arrays(tree)]


class Replayer:
    """A listener that keeps what the real run and the replay gave, and none of the record."""

    def __init__(self):
        self.clear()

    def clear(self):
        self.real, self.replayed, self.results, self.traced_late = [], [], [], []
        self.ops, self.sources = set(), set()

    def __call__(self, evaluation):
        self.traced_late.append(add_missing_traces(evaluation.graph))
        self.ops |= {node.op for node in walk(evaluation.graph.nodes)}
        self.sources |= {held.source for held in evaluation.graph.inputs.values()}
        self.results += bits([value.held.array for value in evaluation.values if value.is_result])
        self.real += bits([value.held.array for value in evaluation.values])
        self.replayed += bits(replay(evaluation.graph, [value.var for value in evaluation.values]))

"""Graphs to replay, recorded from small functions."""

import mlx.core as mx

from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder


def recorded(function, *args):
    """Return the graph of a call, and the variables of its results."""
    evaluations = []
    mx.eval(args)
    with recording(Recorder(evaluations.append)):
        mx.eval(function(*args))
    return evaluations[-1].graph, evaluations[-1].wanted

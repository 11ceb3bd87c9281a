"""Failures that need no element at an end: a mean that drifts, and one integer among many."""

import functools
import math

import mlx.core as mx
import numpy as np

from mlxnan.graph.walk import walk
from mlxnan.sampling import tails
from mlxnan.sampling.forced_draws import ForcedDraws
from mlxnan.sampling.overrides import DRAWN
from mlxnan.sampling.quantiles import Extreme, ladder, nearest_rungs

_DRIFT_TRIALS = 200
_MOST_REPLAYS = 600


def affordable_replays(bench: ForcedDraws) -> int:
    """Under a second's worth, by the size of the step, so that every run gives the same answer."""
    graph = bench.oracle.graph
    elements = bench.size + sum(held.array.size for held in graph.inputs.values())
    work = sum(1 for _ in walk(graph.nodes)) * (1 + elements / 10_000)
    return min(_MOST_REPLAYS, int(5000 / work))


def drift(bench: ForcedDraws, pole: Extreme) -> float:
    """The chance that all elements together lean far enough towards an end.

    Each element's quantile is that of a normal number. Trials shift those numbers until half of
    them fail, and weigh each failure by how much likelier the shift made it.
    """
    rng, every = np.random.default_rng(0), np.arange(bench.size)

    def fails(normals: np.ndarray) -> bool:
        depths = np.array(0.5 - 0.5 * mx.erf(mx.array(normals / math.sqrt(2))), np.float64)
        bench.force(pole, every, depths)
        return bench.fails()

    shift, most = 0.0, 8 / math.sqrt(bench.size)  # beyond that, the chance is negligible
    if not fails(rng.normal(most, size=bench.size)):
        return 0
    for step in range(1, 25):
        failed = fails(rng.normal(shift, size=bench.size))
        shift = min(max(shift + most / (step + 1) * (-1 if failed else 1), 0), most)
    total = 0.0
    for _ in range(_DRIFT_TRIALS):
        if fails(normals := rng.normal(shift, size=bench.size)):
            total += math.exp(bench.size * shift**2 / 2 - shift * normals.sum())
    return min(total / _DRIFT_TRIALS, 1)


def inner_pole(bench: ForcedDraws) -> Extreme | None:
    """An integer between the ends that fails. Each is tried once, as far as that is affordable."""
    values = bench.first.values
    if values is None or not mx.issubdtype(values.dtype, mx.integer):
        return None
    _, starts, counts = np.unique(np.array(values), return_index=True, return_counts=True)
    words = ladder().words
    inner = nearest_rungs((words[starts] + words[starts + counts - 1]) / 2)[1:-1]

    def fails(rungs: np.ndarray, some: np.ndarray) -> bool:
        chosen = np.full(bench.size, DRAWN, np.int32)
        chosen[some] = rungs[some]
        bench.set(chosen)
        return bench.fails()

    every = np.arange(bench.size)
    for start in range(0, len(inner), bench.size)[: affordable_replays(bench)]:
        rungs = np.resize(inner[start : start + bench.size], bench.size)
        if fails(rungs, every):
            needed = tails.needed_of(every, functools.partial(fails, rungs), 1)
            if needed is not None:
                return Extreme(float(words[rungs[needed[0]]]))
    return None

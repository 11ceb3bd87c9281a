"""The audit of a function, as `mlxnan replay` does it for a script."""

import linecache
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxnan.cli.listeners import ready
from mlxnan.monitor.monitor import Monitor, running
from mlxnan.monitor.policy import Policy
from mlxnan.report.sections.noise import Noise
from mlxnan.sampling.audit import Audit


class Audited(NamedTuple):
    hazards: tuple
    fixes: tuple
    noise: Noise


class _Auditing:
    def __init__(self, budget):
        self.audit = Audit(budget, ready)
        self.see = self.audit.see


def audit(function, calls=1, budget=600, seed=0, complete=True):
    mx.random.seed(seed)
    watcher = _Auditing(budget)
    with running(Monitor(Policy("raise", None, True), [watcher])):
        for _ in range(calls):
            mx.eval(function())
    found = Audited(*watcher.audit.finish())
    if complete:
        assert [(d.evaluations > 0, d.problem) for d in found.noise.audited] == [
            (True, None)
        ] * len(found.noise.audited)
    return found


def line(frame):
    return linecache.getline(frame.file, frame.line).strip()


def counted_rate(function, calls):
    """How often a call gives a value that is not finite, by running it."""
    mx.random.seed(1234)
    return sum(not np.isfinite(np.array(function())).all() for _ in range(calls)) / calls


def healthy_seed(function):
    for seed in range(100):
        mx.random.seed(seed)
        if np.isfinite(np.array(function())).all():
            return seed
    raise AssertionError("it always fails")

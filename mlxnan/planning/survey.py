"""Measures the evaluations of one run against float32, and keeps a few to try plans on."""

import time
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks.dtypes import NARROW, dtype_name, dtype_named
from mlxnan.core.precision_plan import MaskChange, Name, Plan
from mlxnan.core.weak import WeakKeys
from mlxnan.diagnose.preparation import replayable
from mlxnan.graph import ops
from mlxnan.graph.nodes import Evaluation, Graph, Input, Var
from mlxnan.planning.flow import Flattened, Flow, Key, Value, half_dtype
from mlxnan.planning.sample import Arrays, Comparison, Sample
from mlxnan.replay import limits, safety

MARGIN = 4  # how many times larger than in this run a value may be on a later input
_MOST_SAMPLES = 64
_MOST_REPEATS = 8  # of failures in code that was seen before, after which a run shows no more
_TESTS = ("isfinite", "isnan", "isinf")
_RUINED = 0.05  # a result as far as this from float32 is no input for a later replay


@dataclass
class Kept:
    """The evaluation that was furthest from float32, of those that ran the same code."""

    sample: Sample
    comparison: Comparison


class Survey:
    """What a run has shown. After `seconds` of measuring, it measures only what is not finite."""

    def __init__(self, seconds: float, applied: Plan | None = None) -> None:
        self._applied = applied  # the plan that the run has
        self.flow = Flow()  # of the first evaluation of each kind
        self.peaks: dict[Key, float] = {}
        self.weights: dict[tuple[Name, str], tuple[Value, int]] = {}
        self.masks: set[MaskChange] = set()
        self.overflowing_masks: set[MaskChange] = set()
        self.kept: dict[frozenset[Key], Kept] = {}
        self.dtype = applied.dtype if applied else None
        self.measured = self.skipped = 0
        self.is_nan_in_float32 = False
        self.has_seen_enough = False
        self._has_compared = self._has_hidden_results = False
        self._seconds, self._repeats = seconds, 0
        self._worst: dict[frozenset[Key], Comparison] = {}  # by the kind of evaluation
        # A loss scaler tests the gradients, drops the step, and goes on with a finite one.
        self._has_tested_gradients = self._has_loss_scaler = False
        self._values: dict[Var, Value] = {}
        # Float32 results, for ruined ones. They let later evaluations show their own faults.
        self._healthy: WeakKeys[mx.array, mx.array] = WeakKeys()
        self._ruined_state: WeakKeys[mx.array, None] = WeakKeys()
        self._room = limits.Room()

    @property
    def worst(self) -> Comparison:
        """How the evaluation that was furthest from float32 compares with it."""
        return max(self._worst.values(), key=lambda found: found.badness, default=Comparison())

    @property
    def knows_its_error(self) -> bool:
        """Whether floats were compared, and no evaluation had all of them out of reach."""
        return self._has_compared and not self._has_hidden_results

    def see(self, evaluation: Evaluation, has_run: bool = True) -> None:
        """Take one evaluation. Its own results are used if it `has_run` here."""
        graph, started = evaluation.graph, time.monotonic()
        is_ruined = any(given.array in self._healthy for given in graph.inputs.values())
        if any(given.array in self._ruined_state for given in graph.inputs.values()):
            if any(ops.display_name(node) in _TESTS for node in graph.nodes):
                self._has_tested_gradients = True
                return
            self.has_seen_enough = True  # from here on, training would show only made-up faults
        if self.has_seen_enough:
            return
        if self._seconds <= 0 and self.measured and not is_ruined and not _has_nan(evaluation):
            self.skipped += 1
            return
        if crashing := safety.crashing_op(graph):
            raise limits.TooLarge(f"A replay of {crashing} on other values could end the process.")
        with replayable(graph):
            self._measure(evaluation, is_ruined, has_run and not is_ruined)
        self._seconds -= time.monotonic() - started

    def _measure(self, evaluation: Evaluation, is_ruined: bool, is_real: bool) -> None:
        inputs = {var: self._mended(given) for var, given in evaluation.graph.inputs.items()}
        graph = Graph(inputs, evaluation.graph.nodes)
        real: Arrays = {value.var: value.held.array for value in evaluation.values}
        results = [value.var for value in evaluation.values if value.is_result]
        sample = Sample(graph, [value.var for value in evaluation.values], results)
        half = half_dtype(sample.flat.flow)
        if half is None and self._applied and sample.flat.flow.modules():
            half = dtype_named(self._applied.dtype)  # the plan has made all of it float32
        if half is None and not is_ruined:
            return
        limits.check_length(graph)
        sample.measure(self._applied.masks if self._applied else ())
        real = {target: x for target, x in real.items() if target in sample.reference}
        if is_real:
            inner = sample.as_recorded(sample.targets.inner) if sample.targets.inner else {}
            comparison = sample.compare(inner | real)
        else:
            comparison = (
                Comparison(is_finite=False) if is_ruined else sample.compare(sample.as_recorded())
            )
        if comparison.badness > _RUINED:
            self._keep_healthy_results(sample, real)
        if half is not None:
            self.dtype = "float16" if self.dtype == "float16" else dtype_name(half)
            self._add(sample, results, comparison)

    def _mended(self, given: Input) -> Input:
        if given.array not in self._healthy:
            return given
        return replace(given, array=self._healthy[given.array])

    def _keep_healthy_results(self, sample: Sample, real: Arrays) -> None:
        for target, array in real.items():
            if sample.is_derivative(target):
                if sample.is_bad(target, array):
                    self._ruined_state[array] = None
            elif sample.is_bad(target, array) or sample.error(target, array) > _RUINED:
                healthy = sample.reference[target]
                if array.dtype in NARROW and _fits(healthy, array.dtype):
                    healthy = healthy.astype(array.dtype)
                mx.eval(healthy)
                self._healthy[array] = healthy

    def _add(self, sample: Sample, results: list[Var], comparison: Comparison) -> None:
        self.measured += 1
        self.is_nan_in_float32 |= sample.is_nan_in_float32
        for key, peak in sample.peaks.items():
            self.peaks[key] = max(peak, self.peaks.get(key, 0))
        self._has_compared |= bool(sample.targets.compared)
        self._has_hidden_results |= sample.targets.is_hidden
        self.weights |= {key: (x, sample.sizes.get(x, 0)) for key, x in sample.flat.weights.items()}
        self.masks |= sample.masks.changes
        self.overflowing_masks |= sample.masks.overflowing
        kind = sample.flat.flow.keys()
        is_a_good_step = comparison.is_finite and any(map(sample.is_derivative, sample.reference))
        if is_a_good_step and self._has_tested_gradients:
            self._has_loss_scaler = True
            for dropped in [k for k, found in self._worst.items() if found.only_gradients]:
                self._worst[dropped] = Comparison()
                self.kept.pop(dropped, None)
        worst = self._worst.get(kind)
        if worst is None:
            self._repeats = 0
            self._link(sample, results)
        elif not comparison.is_finite and not self._has_tested_gradients:
            self._repeats += 1
            self.has_seen_enough = self._repeats >= _MOST_REPEATS
        if comparison.only_gradients and self._has_loss_scaler:
            return
        self._worst[kind] = max(worst or comparison, comparison, key=lambda found: found.badness)
        if earlier := self.kept.get(kind):
            is_wanted = comparison.badness > earlier.comparison.badness
        else:  # each holds its inputs, which in training are the weights of its step
            has_room = len(self.kept) < _MOST_SAMPLES and self._room.has_space()
            is_wanted = has_room or comparison is self.worst or not self.kept
        if is_wanted:
            self.kept[kind] = Kept(sample, comparison)

    def _link(self, sample: Sample, results: list[Var]) -> None:
        """Add a sample to the run's flow, in which float32 goes from one evaluation to the next."""
        flat = Flattened(sample.graph, results, self._values)
        for var in sample.graph.inputs.keys() - self._values.keys():
            flat.values[var].arrives_wide = sample.flat.values[var].arrives_wide
        self.flow.extend(flat.flow)
        made = (var for var in sample.reference if isinstance(var, Var))
        self._values |= {v: flat.values[v] for v in made if not flat.values[v].is_derivative}


def _has_nan(evaluation: Evaluation) -> bool:
    """Return whether a result has a NaN or +inf. A -inf alone may well be a mask."""
    arrays = [value.held.array for value in evaluation.values]
    flagged = (x for x, flag in zip(arrays, checks.nonfinite(arrays), strict=True) if flag)
    return any(found.nan or found.posinf for found in map(checks.statistics, flagged))


def _fits(array: mx.array, dtype: mx.Dtype) -> bool:
    found = checks.statistics(array)
    peak = max(abs(found.finite_min or 0), abs(found.finite_max or 0))
    return bool(peak * MARGIN <= mx.finfo(dtype).max)

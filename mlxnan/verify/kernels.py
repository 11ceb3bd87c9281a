"""Compares what compiled calls really gave with the same ops one by one, and isolates a kernel."""

import itertools
from dataclasses import dataclass, field, replace

import mlx.core as mx

from mlxnan import compat
from mlxnan.checks import compare, masks
from mlxnan.core import budget
from mlxnan.diagnose import compile_check
from mlxnan.diagnose.experiments import with_reproducer
from mlxnan.diagnose.fault import call_among
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.fusion import description, reproducer
from mlxnan.fusion.isolation import Isolation, Isolator
from mlxnan.graph import ops
from mlxnan.graph.nodes import Call, Graph, Var
from mlxnan.graph.walk import Visit
from mlxnan.replay.interpreter import Run, replay
from mlxnan.replay.program import compiled_calls
from mlxnan.replay.safety import crashing_op
from mlxnan.replay.sandbox import Sandbox
from mlxnan.replay.symptom import FailureTest, Results
from mlxnan.report import wording
from mlxnan.report.report import Report
from mlxnan.report.sections.verify import Difference, Wrong
from mlxnan.verify.finding import difference, place_of, report_of
from mlxnan.verify.rounding import ROUNDINGS, jittered

_NOISY_REPLAYS = 3


@dataclass(frozen=True, eq=False)
class Disagreement(FailureTest):
    """The test for results that are not those of an uncompiled run."""

    reference: Results = field(default_factory=dict)

    def persists(self, results: Results) -> bool:
        return any(not compare.close(results[var], self.reference[var]) for var in self.alarming)

    def fails_anywhere(self, results: Results) -> bool:
        return self.persists(results)


def disagreement(graph: Graph, real: Results) -> Disagreement | None:
    """Return the test for the results that compiling changed by more than rounding would."""
    eager = dict(zip(real, replay(graph, real), strict=True))
    suspects = [var for var in real if not compare.close(real[var], eager[var])]
    # A fused kernel may round otherwise, which can flip an expert or grow through the layers.
    for seed in range(0 if crashing_op(graph) else _NOISY_REPLAYS):
        if suspects:
            budget.check()
            noisy = dict(zip(suspects, _with_noise(graph, suspects, seed), strict=True))
            suspects = [v for v in suspects if not _is_as_close(real[v], eager[v], noisy[v])]
    if not suspects:
        return None
    alarming = {var: mx.ones(eager[var].shape, mx.bool_) for var in suspects}
    return Disagreement(graph, alarming, {var: eager[var] for var in suspects})


def _with_noise(graph: Graph, wanted: list[Var], seed: int) -> list[mx.array]:
    seeds = itertools.count(seed << 24)

    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        name, outputs = ops.display_name(visit.node), run(call)
        if visit.top.op != "compile" or name not in ops.ELEMENTWISE or name in ops.NEVER_ROUND:
            return outputs
        return [jittered(x, x.dtype, next(seeds)) if masks.is_float(x) else x for x in outputs]

    return replay(graph, wanted, hook)


def _is_as_close(real: mx.array, eager: mx.array, noisy: mx.array) -> bool:
    if masks.is_float(real) or real.shape != eager.shape:
        return compare.close(real, eager, noisy)
    return masks.count(real != eager) <= ROUNDINGS * masks.count(noisy != eager)


def isolate(
    test: Disagreement, real: Results, when: str, options: DiagnosisOptions
) -> tuple[Report | None, str | None]:
    """Return the report of the wrong kernel, or else a note. With neither, it was rounding."""
    var = next(iter(test.alarming))
    harm = _difference(real[var], test.reference[var])
    with Sandbox(budget.current()) as sandbox:
        isolator = Isolator(test, options.traces, sandbox)
        found = isolator.run()
    with budget.suspended():  # or what the search has found would be lost
        if found is not None:
            report = _with_kernel(found, test, harm, when, options)
            return report and report.with_notes(*isolator.notes), None
        calls = compiled_calls(test.graph)
        if not isolator.notes or not calls:
            return None, wording.differs_unconfirmed(call_among(calls, when))
        wrong = Wrong("kernel", "uncompiled", harm, function=calls[-1].options["name"])
        report = report_of(place_of(Visit(calls[-1]), harm), wrong, call_among(calls, when))
        return report.with_notes(*isolator.notes), None


def _difference(array: mx.array, reference: mx.array) -> Difference:
    share = compare.tolerance(array.dtype) if masks.is_float(array) else 0.0
    return difference(array, reference, share)


def _is_rounding(compiled: mx.array, eager: mx.array) -> bool:
    """Return whether arrays are close. No rounding changes the sign of an exact zero."""
    if not compare.close(compiled, eager):
        return False
    is_zero = (compiled == 0) & (eager == 0)
    return compare.same(*(mx.where(is_zero, x, mx.ones_like(x)) for x in (compiled, eager)))


def _with_kernel(
    found: Isolation, test: Disagreement, harm: Difference, when: str, options: DiagnosisOptions
) -> Report | None:
    compiled, eager = found.verified.wrong[found.port], found.region.program.eager()[found.port]
    if _is_rounding(compiled, eager):
        return None
    kernel, port = description.describe_fault(found), found.region.ports[found.port]
    at_the_op = _difference(compiled, eager)
    place = place_of(Visit(port.unit.node, Visit(found.call)), at_the_op, port.gradient is not None)
    wrong = Wrong("kernel", "uncompiled", at_the_op, harm, function=kernel.region.function)
    report = replace(
        report_of(place, wrong, call_among([found.call], when)),
        headline=wording.headline_of_kernel(kernel, None, compat.platform_name()),
        kernel=kernel,
        hazards=compile_check.baked_shape(kernel),
        fixes=(compile_check.workaround(found, test),),
    )
    if options.repro is None:
        return report
    return with_reproducer(report, options.repro, reproducer.plans_for(found, kernel.rounding))

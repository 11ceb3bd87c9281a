"""Saves the evaluation of an alarm as a capture, and checks that it fails again when loaded."""

import hashlib
import platform
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import mlx.core as mx

from mlxnan import checks, compat
from mlxnan.captures import files
from mlxnan.captures.schema import Contents, Retraces
from mlxnan.checks import masks
from mlxnan.containment import suppressed
from mlxnan.core import progress, ranks
from mlxnan.core.budget import Budget, OutOfTime
from mlxnan.diagnose import capture_runs, first_disagreement, preparation, silent_faults
from mlxnan.failures import first_line
from mlxnan.fusion import stale_trace
from mlxnan.graph import devices
from mlxnan.graph.construct import Shape, blank
from mlxnan.graph.devices import device_for
from mlxnan.graph.nodes import Evaluation, Graph, Input, Trace, Value
from mlxnan.graph.walk import with_earlier
from mlxnan.history.divergence import Finding
from mlxnan.record import collectives, recorder, traces
from mlxnan.replay.limits import TooLarge, room_for_an_experiment
from mlxnan.replay.sandbox import Sandbox
from mlxnan.replay.symptom import Symptom
from mlxnan.replay.tapped_run import TappedRun
from mlxnan.report.report import Report

_NO_INPUTS = "No capture was saved: the guard did not keep the inputs of this call."
_HEALTHY = "The capture does not fail when it is loaded and run again."
_FIRST = "The capture is of the first time that this origin failed."


@dataclass(frozen=True)
class CaptureFolder:
    """Where a run saves its captures, and those that it has saved there."""

    path: Path
    saved: set[Path] = field(default_factory=set, compare=False)


def save_capture(
    report: Report,
    evaluation: Evaluation | None,
    folder: CaptureFolder,
    budget: Budget,
    climb: Finding | None = None,
) -> Report:
    """Return the report with the capture's path, or the reason why there is none."""
    if evaluation is None:
        return report.with_notes(_NO_INPUTS)
    with suppressed(Exception) as saving:
        path = ranks.own_path(folder.path / _name(report))
        if path in folder.saved and path.exists():
            return replace(report, capture=str(path)).with_notes(_FIRST)
        with progress.tracking(), device_for(evaluation.graph):
            progress.stage("saving the capture")
            files.write(
                _with_first_step_off_course(_contents(report, evaluation, budget), climb), path
            )
    if saving.error is not None:
        return report.with_notes(f"The capture could not be saved: {first_line(saving.error)}")
    folder.saved.add(path)
    return _checked(replace(report, capture=str(path)), evaluation, path, budget)


def _name(report: Report) -> str:
    """Return a name that is the same for every alarm of one origin, in any run."""
    place = report.origin
    frame = place.frame if place else None
    key = place.key if place else [result.name for result in report.results]
    words = (Path(frame.file).stem, str(frame.line)) if frame else ("capture",)
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", "-".join(words)).strip("-")[-60:]
    return f"{readable}-{hashlib.sha256(ascii(key).encode()).hexdigest()[:8]}"


def _contents(report: Report, evaluation: Evaluation, budget: Budget) -> Contents:
    # A wrong kernel or a frozen trace may have done its harm in an earlier evaluation.
    of_compile = bool(report.compile_only or report.hazards)
    graph = with_earlier(evaluation.graph) if of_compile else evaluation.graph
    preparation.add_missing_traces(graph)
    collectives.fill_in(graph)
    contents = Contents(
        Evaluation(graph, _results(evaluation, bool(report.silent))),
        report.to_dict(),
        versions(),
        recorder.variable_names(),
        earlier=tuple(traces.process_traces) if of_compile else (),
        retraces=_retraces(graph) if report.hazards else {},
    )
    if report.origin is None or report.origin.kind == "input" or report.kernel or report.silent:
        return contents
    with suppressed(TooLarge, OutOfTime), budget.enforced():
        tapped = TappedRun(graph, [value.var for value in contents.evaluation.values])
        witness, fingerprints = first_disagreement.evidence(tapped, report.origin)
        return replace(contents, witness=witness, fingerprints=fingerprints)
    return contents


def _with_first_step_off_course(contents: Contents, climb: Finding | None) -> Contents:
    """Add the step at which the run left its course, if it was kept."""
    with suppressed(TooLarge):
        if climb is not None and (state := climb.state()) is not None:
            variables = climb.variables | contents.variables
            return replace(contents, guilty=state.step, variables=variables)
    return contents


def _results(evaluation: Evaluation, is_silent: bool = False) -> list[Value]:
    """Return the results. For a silent fault, add all that was asked for and never computed."""
    known = {value.var: value for value in evaluation.values if value.is_result}
    missing = [var for var in evaluation.wanted if is_silent and var not in known]
    asked = [Value(var, Input(blank((), var.dtype), "earlier"), True) for var in missing]
    return [*known.values(), *asked]


def versions() -> dict[str, str]:
    """Return the versions, device and platform that a capture records."""
    found = {
        "mlx": mx.__version__,
        "device": devices.device_name(mx.default_device()),
        "platform": compat.platform_name(),
        "python": platform.python_version(),
    }
    for name in ("mlxnan", "mlx-lm"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _retraces(graph: Graph) -> Retraces:
    """Return the traces that show what was frozen, since the script will be gone."""
    made: Retraces = {}

    def retrace(trace: Trace, shapes: list[Shape]) -> Trace:
        made[trace, tuple(shapes)] = preparation.retrace(trace, shapes)
        return made[trace, tuple(shapes)]

    with suppress(preparation.ProgramRaised):
        stale_trace.retrace_and_compare(graph, retrace)
    return made


def _checked(report: Report, evaluation: Evaluation, path: Path, budget: Budget) -> Report:
    with suppressed(Exception) as check, progress.tracking(), budget.enforced():
        progress.stage("checking the capture")
        progress.replaying()
        # Loading it makes a second copy of every input.
        room_for_an_experiment().require((path / files.TENSORS).stat().st_size)
        with device_for(evaluation.graph):
            fails = _fails_again(files.read(path)(), evaluation, budget)
        return report if fails else report.with_notes(_HEALTHY)
    assert check.error is not None
    return report.with_notes(f"The capture was saved, but not run again: {first_line(check.error)}")


def _fails_again(contents: Contents, real: Evaluation, budget: Budget) -> bool:
    """Return whether a loaded capture fails as on a machine with none of this one's kernels."""
    evaluation = contents.evaluation
    if contents.report["silent"] is not None:
        inspection = silent_faults.inspect(evaluation.graph, [v.var for v in evaluation.values])
        return silent_faults.detect_silent(inspection, "") is not None
    before = {a.var: b.held.array for a, b in zip(evaluation.values, _results(real), strict=True)}
    counts = {var: checks.statistics(array) for var, array in before.items()}
    # Beside a NaN, an Inf may be a mask.
    alarming = {var: masks.nan(before[var]) for var in before if counts[var].nan} or {
        var: masks.bad(before[var]) for var in before if counts[var].first_bad is not None
    }
    symptom = Symptom(evaluation.graph, alarming, before)

    def is_as_bad(again: Evaluation) -> bool:
        return symptom.persists({v.var: v.held.array for v in again.values}, same_value=True)

    if is_as_bad(capture_runs.run_eagerly(contents.evaluation)):
        return True
    if not capture_runs.has_traces(contents.evaluation.graph):
        return False
    with Sandbox(budget) as sandbox:
        return is_as_bad(capture_runs.run_compiled(contents, sandbox, with_users_cache=False))

"""Diagnoses a capture, as it was or with a change, and says whether its fault stays."""

from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxnan import compat
from mlxnan.captures.schema import Unusable
from mlxnan.containment import suppressed
from mlxnan.core import progress
from mlxnan.core.budget import Budget
from mlxnan.diagnose import bad_index, first_disagreement, silent_faults
from mlxnan.diagnose.capture_changes import LoadCopy, Staged, WhatIfOptions, apply_what_if
from mlxnan.diagnose.capture_runs import has_traces, run_compiled, run_eagerly
from mlxnan.diagnose.detect import detect
from mlxnan.diagnose.divergence import lead_with
from mlxnan.diagnose.explain import explain
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.failures import first_line
from mlxnan.graph import devices
from mlxnan.graph.devices import made_default
from mlxnan.replay.sandbox import Sandbox
from mlxnan.report.report import Report
from mlxnan.report.sections.what_if import Disagreement, WhatIf

_FROM_BEFORE = (
    "The origin is in an earlier evaluation, which the capture tells of but does not hold, "
    "so no change reaches it."
)


def diagnose_capture(
    load_copy: LoadCopy, changes: WhatIfOptions, options: DiagnosisOptions
) -> tuple[Report, Staged]:
    """Return the report of a capture with changes. Raises `Unusable` if MLX refuses it."""
    with suppressed(Exception) as attempt:  # MLX has no one class for what it refuses
        staged = apply_what_if(load_copy, changes)
        with made_default(devices.device_named(staged.device)), progress.tracking():
            report = _examine(staged, replace(options, earlier=staged.contents.earlier))
            return _with_what_if(report, load_copy, staged, changes), staged
    assert attempt.error is not None
    if isinstance(attempt.error, Unusable):
        raise attempt.error
    how = "" if changes == WhatIfOptions() else " with these changes"
    raise Unusable(f"the capture does not run{how}: {first_line(attempt.error)}")


def _examine(staged: Staged, options: DiagnosisOptions) -> Report:
    contents = staged.contents
    when = contents.report["when"] or "the capture"
    graph, wanted = contents.evaluation.graph, [value.var for value in contents.evaluation.values]
    fault, ran = None, "uncompiled"
    if contents.report.get("silent") is not None:
        fault = silent_faults.detect_silent(silent_faults.inspect(graph, wanted), when)
    elif staged.changes:  # other keys or another dtype may put an index out of range
        fault = bad_index.find(graph, wanted, when)
    fault = fault or detect(run_eagerly(contents.evaluation), when)
    # A fault that never needed compiling is not worth the seconds that each kernel takes.
    worth_compiling = contents.report.get("compile_only") is not False or not staged.changes
    if fault is None and worth_compiling and has_traces(graph):
        progress.stage("running the capture compiled, in a new process")
        ran = "compiled and uncompiled"
        with Sandbox(Budget(options.seconds)) as sandbox:
            for with_users_cache in (True, False):
                fault = fault or detect(run_compiled(contents, sandbox, with_users_cache), when)
    if fault is None:
        return Report(False, f"nothing found when the capture ran {ran}", when)
    return explain(fault, options)


def _with_what_if(
    report: Report, load_copy: LoadCopy, staged: Staged, changes: WhatIfOptions
) -> Report:
    contents = staged.contents
    same = report.found and _place(report.to_dict()) == _place(contents.report)
    there, here = contents.versions["platform"], compat.platform_name()
    report = report.with_notes(*staged.notes)
    if same:
        report = report.with_section(contents.history)
    if same and not staged.changes:
        if contents.divergence is not None:  # its steps are gone, so this is what was found then
            report = replace(lead_with(report, contents.divergence), fixes=contents.fixes)
        return report
    inputs = contents.evaluation.graph.inputs.values()
    earlier = [part.origin.place.stack for held in inputs for part in held.provenance]
    if same and report.origin and report.origin.stack in earlier:
        report = report.with_notes(_FROM_BEFORE)
    only_moved = replace(changes, device=None) == WhatIfOptions()
    disagreement = _disagreement(load_copy, staged) if only_moved and not same else None
    made = staged.changes + ((f"with {here}",) if there != here and not staged.changes else ())
    return report.with_section(WhatIf(made, report.found, same, there, here, disagreement))


def _place(report: dict[str, Any]) -> Any:
    origin = report.get("origin")
    return isinstance(origin, dict) and [origin.get(key) for key in ("op", "stack", "phase")]


def _disagreement(load_copy: LoadCopy, staged: Staged) -> Disagreement | None:
    """Return the first op that differs, on the same operands if both devices are at hand."""
    first = apply_what_if(load_copy, WhatIfOptions())
    if first.device == staged.device or first.contents.versions["mlx"] != mx.__version__:
        return first_disagreement.with_capture(staged.contents)
    return first_disagreement.between(first.contents.evaluation, staged.contents.evaluation)

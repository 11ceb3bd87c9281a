"""Diagnoses a capture, as it was or with a change, and says whether its fault stays."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlxnan import compat
from mlxnan.captures import changing, comparing, running
from mlxnan.captures.contents import Contents, Unusable
from mlxnan.checks.formats import dtype_name
from mlxnan.containment import suppressed
from mlxnan.diagnose import progress
from mlxnan.failures import first_line
from mlxnan.fusion.lab import Lab
from mlxnan.graph import spelling
from mlxnan.graph.devices import made_default
from mlxnan.graph.nodes import Window
from mlxnan.inquiry import examining, silent, strays
from mlxnan.inquiry.effort import Effort
from mlxnan.report.what_if import Disagreement, WhatIf
from mlxnan.report.whole import Report
from mlxnan.sampling import earlier, keys

Fresh = Callable[[], Contents]  # gives a copy that may be edited

_FROM_BEFORE = (
    "The origin is in an earlier evaluation, which the capture tells of but does not hold, "
    "so no change reaches it."
)


@dataclass(frozen=True)
class Changes:
    dtype: str | None = None
    device: str | None = None
    compile: bool = True
    seed: int | None = None


@dataclass(frozen=True)
class Staged:
    """A capture, ready to run on this machine."""

    contents: Contents
    device: str
    changes: tuple[str, ...]
    notes: tuple[str, ...]


def has_gpu() -> bool:
    with suppressed(ValueError, RuntimeError) as refusal:
        mx.eval(mx.add(0, 0, stream=mx.gpu))
    return refusal.error is None


def stage(fresh: Fresh, changes: Changes) -> Staged:
    contents, made, notes = fresh(), [], []
    was = "gpu" if "gpu" in changing.devices(contents) else "cpu"
    stays = was == "gpu" and has_gpu() and changes.dtype != "float64"  # which only the CPU has
    device = changes.device or ("gpu" if stays else "cpu")
    if device == "gpu" and not has_gpu():
        raise Unusable("MLX has no GPU on this machine")
    if device != was:
        changing.to_device(contents, spelling.device_named(device))
    made += [f"on the {device.upper()}"] * bool(changes.device or device != was)
    with made_default(spelling.device_named(device)):
        if not changes.compile:
            notes += ["Nothing in the capture was compiled."] * (
                not running.has_traces(contents.window.graph)
            )
            contents = replace(contents, window=running.uncompiled(contents.window), earlier=())
            made.append("uncompiled")
        if changes.dtype is not None:
            name = changes.dtype
            old = changing.to_dtype(contents, spelling.dtype_named(name))
            made.append(
                f"with {name} for {' and '.join(map(dtype_name, old))}" if old else f"in {name}"
            )
            notes += [f"The capture was already in {name}."] * (not old)
        if changes.seed is not None:
            graph = earlier.with_draws(contents.window.graph)
            notes += ["The capture holds no random draw."] * (not keys.draws(graph))
            window = Window(keys.reseeded(graph, changes.seed), contents.window.values)
            contents = replace(contents, window=window)
            made.append(f"with seed {changes.seed}")
    return Staged(contents, device, tuple(made), tuple(notes))


def diagnose(fresh: Fresh, changes: Changes, effort: Effort) -> tuple[Report, Staged]:
    """Raises `Unusable` if MLX refuses to run it."""
    with suppressed(Exception) as attempt:  # MLX has no one class for what it refuses
        staged = stage(fresh, changes)
        with made_default(spelling.device_named(staged.device)), progress.tracking():
            report = _examine(staged, replace(effort.restarted(), earlier=staged.contents.earlier))
            return _with_what_if(report, fresh, staged, changes), staged
    assert attempt.error is not None
    if isinstance(attempt.error, Unusable):
        raise attempt.error
    how = "" if changes == Changes() else " with these changes"
    raise Unusable(f"the capture does not run{how}: {first_line(attempt.error)}")


def _examine(staged: Staged, effort: Effort) -> Report:
    contents = staged.contents
    when = contents.report["when"] or "the capture"

    def examine(window: Window) -> Report | None:
        return examining.examine(window, when, lambda _: True, effort)

    graph, wanted = contents.window.graph, [value.var for value in contents.window.values]
    report, ran = None, "uncompiled"
    if contents.report.get("silent") is not None:
        report = silent.find(graph, wanted, when, effort)
    elif staged.changes:  # other keys or another dtype may put an index out of range
        report = strays.find(graph, wanted, when)
    report = report or examine(running.eager(contents.window))
    # A fault that never needed compiling is not worth the seconds that each kernel takes.
    worth_compiling = contents.report.get("compile_only") is not False or not staged.changes
    if report is None and worth_compiling and running.has_traces(contents.window.graph):
        progress.stage("running the capture compiled, in a new process")
        ran = "compiled and uncompiled"
        with Lab(effort.budget) as lab:
            for with_users_cache in (True, False):
                report = report or examine(running.compiled(contents, lab, with_users_cache))
    return report or Report(False, f"nothing found when the capture ran {ran}", when)


def _with_what_if(report: Report, fresh: Fresh, staged: Staged, changes: Changes) -> Report:
    contents = staged.contents
    same = report.found and _place(report.to_dict()) == _place(contents.report)
    there, here = contents.versions["platform"], compat.platform_name()
    notes = report.notes + staged.notes
    if same:
        report = replace(report, history=contents.history)
    if same and not staged.changes:
        return replace(report, notes=notes)
    marks = [mark for held in contents.window.graph.inputs.values() for mark in held.marks]
    if same and any(
        report.origin and mark.story.origin.stack == report.origin.stack for mark in marks
    ):
        notes += (_FROM_BEFORE,)
    only_moved = replace(changes, device=None) == Changes()
    disagreement = _disagreement(fresh, staged) if only_moved and not same else None
    made = staged.changes + ((f"with {here}",) if there != here and not staged.changes else ())
    what_if = WhatIf(made, report.found, same, there, here, disagreement)
    return replace(report, what_if=what_if, notes=notes)


def _place(report: dict[str, Any]) -> Any:
    origin = report.get("origin")
    return isinstance(origin, dict) and [origin.get(key) for key in ("op", "stack", "phase")]


def _disagreement(fresh: Fresh, staged: Staged) -> Disagreement | None:
    """Where both devices are at hand, every op can be given the very same operands."""
    first = stage(fresh, Changes())
    if first.device == staged.device or first.contents.versions["mlx"] != mx.__version__:
        return comparing.with_capture(staged.contents)
    return comparing.between(first.contents.window, staged.contents.window)

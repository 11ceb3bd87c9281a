"""`mlxnan.explain`: the report for one call, healthy or not."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxnan.diagnose import masks, telling
from mlxnan.diagnose.births import Analysis, Kind
from mlxnan.diagnose.origin import Culprit
from mlxnan.failures import warn_once
from mlxnan.graph import trees
from mlxnan.graph.nodes import Site, Window
from mlxnan.guard import inquiry, verdict
from mlxnan.guard.policy import NonFiniteError, Policy
from mlxnan.guard.watcher import Watcher, running
from mlxnan.record import windows
from mlxnan.record.compiled import argument_names
from mlxnan.record.reach import Reach
from mlxnan.record.recorder import Recorder
from mlxnan.record.state import paused
from mlxnan.report.data import Report
from mlxnan.report.words import location, spelled


class _Explaining(Watcher):
    def __init__(self) -> None:
        self.reports: list[Report] = []
        self.notes: dict[str, None] = {}
        super().__init__(Policy(self.reports.append), sees_all=True)

    def __call__(self, window: Window) -> None:
        if not self.reports:
            super().__call__(window)
        if not self.reports:
            try:
                self.notes |= dict.fromkeys(_harmless_births(window))
            except Exception as error:
                warn_once("looking for harmless overflows", error)


def explain(
    fun: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> Report:
    """Call `fun(*args, **kwargs)` once, evaluate what it returns, and report on it."""
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple of arguments, and got {type(args).__name__}")
    args, kwargs = tuple(args), dict(kwargs or {})
    watcher = _Explaining()
    recorder = watcher.recorder
    with running(watcher):
        with paused():
            names = argument_names(fun, args, kwargs)
            for array, name in zip(trees.arrays((args, kwargs)), names, strict=True):
                recorder.add_input(array, "given", Site(), name)
        try:
            result = fun(*args, **kwargs)
        except NonFiniteError as error:  # of a `mlxnan.compile` or `watch` inside
            return watcher.reports[0] if watcher.reports else error.report
        with paused():
            left = _left_behind(recorder, fun, (result, args, kwargs))
            arrays = trees.arrays(result) + left
            names = trees.names(result, "output")
            windows.evaluate(recorder, arrays, lambda: mx.eval(arrays), names=names)
    if watcher.reports:
        return watcher.reports[0]
    report = Report(False, watcher.summary(), unseen=tuple(recorder.unseen))
    return replace(report, notes=tuple(watcher.notes))


def _left_behind(recorder: Recorder, fun: Any, data: Any) -> list[mx.array]:
    """What the call computed and put into a model, an optimizer or an object that it returns."""
    found = []
    for _, array in Reach((fun, data)).arrays:
        slot = recorder.registry.get(array)
        node = slot.step.node if slot and slot.step else None
        if slot and node and slot.var in node.outputs:  # not what escaped from a transform
            found.append(array)
    return found


def _harmless_births(window: Window) -> list[str]:
    """A note for each line that made a non-finite value which reached no result."""
    with inquiry.device_for(window.graph):
        verdict.complete(window.graph)
        analysis = Analysis(window.graph, list(dict.fromkeys(v.var for v in window.values)))
        places = [
            telling.place(analysis, Culprit(birth, masks.first(birth.mask, 1)[1]), False)
            for birth in analysis.of_kind(Kind.FAULT)
            if birth.story is None
        ]
    return [
        f"{place.op} at {location(place.frame)} gives {spelled(place.value)} in {place.dtype}"
        f"{' in the backward pass' * (place.phase == 'backward')}, which reaches no result."
        for place in places
        if place.frame is not None
    ]

"""Whichever stage of mlxnan fails, the program goes on or gets its alarm, with its state whole."""

import itertools
import warnings
from contextlib import nullcontext

import mlx.core as mx
import pytest
from monitor.logarithm import BAD, GOOD, training
from support import bisect, bits, write

import mlxnan

pytestmark = pytest.mark.slow
# What is broken, and how much of the finding is left.
STAGES = {
    "patch": ("mlxnan.patch.bindings.rebind", "origin"),
    "record a trace": ("mlxnan.record.traces.argument_names", "alarm"),
    "record an op": ("mlxnan.record.sites.here", "alarm"),
    "scan": ("mlxnan.checks.nonfinite", "nothing"),
    "replay": ("mlxnan.replay.interpreter.Interpreter.run", "alarm"),
    "search": ("mlxnan.origin.search.find", "alarm"),
    "fixes": ("mlxnan.fixes.trials.Trials.run", "origin"),
    "fusion": ("mlxnan.fusion.stale_trace.retrace_and_compare", "origin"),
    "strict": ("mlxnan.silent.liveness.behind", "origin"),
    "history": ("mlxnan.history.log._magnitudes", "origin"),
    "capture": ("mlxnan.captures.files.write", "origin"),
    "render a section": ("mlxnan.report.rows.before_fixes", "origin"),
    "render": ("mlxnan.report.text.print_report", "origin"),
}


def broken(*args, **kwargs):
    raise RuntimeError("injected")


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_that_fails_costs_at_most_the_finding(stage, watched, monkeypatch, tmp_path):
    step, state = training(mx.compile)
    mx.eval(step(GOOD), step(GOOD), state)
    expected, (target, left) = bits(state), STAGES[stage]

    step, state = training(mlxnan.compile, strict=True, capture=tmp_path)
    monkeypatch.setattr(target, broken)
    report, text = None, ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with mlxnan.watch() if watched else nullcontext():
            step(GOOD), step(GOOD)
            assert bits(state) == expected
            try:
                step(BAD)
            except mlxnan.NonFiniteError as error:
                report, text = error.report, str(error)
    told = [str(warning.message) for warning in caught]
    assert "injected" in " ".join([*told, *text.split()]) and len(set(told)) == len(told)
    # A watcher learns of an evaluation's results from the recording.
    assert (report is None) == (left == "nothing" or (watched and stage == "record an op"))
    if report is not None:
        assert bits(state) == expected and "NaN" in text
        assert left == "alarm" or report.origin.op == "log"


@pytest.mark.slow
def test_a_failure_in_the_search_for_a_wrong_kernel_keeps_the_alarm(monkeypatch):
    """The replay is made to come out finite, as it does when only the kernel is wrong."""
    monkeypatch.setattr("mlxnan.fusion.isolation.Isolator.run", broken)
    monkeypatch.setitem(mlxnan.graph.functions._SPECIAL, "log", mx.abs)
    step, state = training(mlxnan.compile)
    step(GOOD)
    before = bits(state)
    with pytest.warns(RuntimeWarning, match="isolating"), pytest.raises(mlxnan.NonFiniteError):
        step(BAD)
    assert bits(state) == before


@pytest.mark.parametrize("nth", [0, 1, 3])
def test_one_op_that_went_unrecorded_does_not_hide_a_nan(nth, monkeypatch):
    calls, slot = itertools.count(), mlxnan.record.recorder.Recorder.value_of
    monkeypatch.setattr(
        "mlxnan.record.recorder.Recorder.value_of",
        lambda *args: broken() if next(calls) == nth else slot(*args),
    )
    step, _ = training(mlxnan.compile)
    with pytest.warns(RuntimeWarning, match="injected"), pytest.raises(mlxnan.NonFiniteError):
        step(BAD)


def test_bisect_writes_its_json_and_sets_its_status_when_no_view_works(tmp_path):
    source = """
    import mlx.core as mx, mlxnan.report.rows, mlxnan.report.sections.history
    mlxnan.report.rows.finding = mlxnan.report.sections.history.History.as_json = None
    for x in (3.0, 2.0, 1.0, -1.0):
        print(mx.log(x).item())
    """
    done, report = bisect(tmp_path, write(tmp_path, source))
    assert (done.returncode, report["origin"]["op"], report["history"]) == (1, "log", None)
    assert "NaN in log, at " in done.stderr and "Traceback" not in done.stderr

"""The steps of `explain`: each adds its section, and one that fails leaves the others."""

import mlx.core as mx
import pytest
from support import alarm, explain

import mlxnan
from mlxnan.core.budget import OutOfTime
from mlxnan.diagnose.explain import STEPS
from mlxnan.replay.limits import TooLarge

# The part of the report that each step adds for `noisy_logarithm`.
SECTIONS = {
    "trying fixes": "fixes",
    "trying rows of the batch alone": "batch",
    "replaying random draws": "noise",
    "measuring magnitudes": "figures",
}


def noisy_logarithm():
    x = mx.array([[1.0, 2.0], [3.0, -9.0], [4.0, 5.0]])
    return explain(lambda x: mx.log(x + mx.random.uniform(shape=x.shape)), x)


def sections(report):
    return {name for name in SECTIONS.values() if getattr(report, name)}


def raising(error):
    def step(fault, report, options):
        raise error

    return step


def test_each_step_adds_its_section():
    report = noisy_logarithm()
    assert sections(report) == set(SECTIONS.values())
    assert report.batch.alone == (1,) and report.figures.maps and not report.notes


@pytest.mark.parametrize("stage", [next(iter(STEPS)), *SECTIONS])
def test_a_step_that_fails_warns_and_leaves_the_others(stage, monkeypatch):
    monkeypatch.setitem(STEPS, stage, raising(KeyError("injected")))
    with pytest.warns(RuntimeWarning, match=stage) as caught:
        report = noisy_logarithm()
    assert len(caught) == 1 and report.origin.op == "log"
    assert sections(report) >= set(SECTIONS.values()) - {SECTIONS.get(stage)}


@pytest.mark.parametrize("error", [OutOfTime(), TooLarge("injected")], ids=["time", "memory"])
def test_a_step_that_runs_out_leaves_the_others_and_does_not_warn(error, monkeypatch):
    monkeypatch.setitem(STEPS, "trying fixes", raising(error))
    report = noisy_logarithm()
    assert sections(report) == set(SECTIONS.values()) - {"fixes"}
    assert any("budget" in note for note in report.notes) == isinstance(error, OutOfTime)


def test_a_progress_line_that_cannot_be_written_leaves_the_report(monkeypatch):
    def stage(doing):
        if doing == "trying fixes":
            raise BrokenPipeError

    monkeypatch.setattr("mlxnan.core.progress.stage", stage)
    with pytest.warns(RuntimeWarning, match="trying fixes"):
        assert noisy_logarithm().origin.op == "log"


def test_a_failure_in_wording_the_report_leaves_the_alarm(monkeypatch):
    monkeypatch.setattr("mlxnan.report.wording.headline", None)
    with pytest.warns(RuntimeWarning, match="wording the report"):
        report = alarm(mlxnan.compile(mx.log), mx.array(-1.0))
    assert report.found and report.results[0].nan == 1


@pytest.mark.parametrize("keep_inputs", [True, False])
def test_it_says_that_it_looks_further_only_if_experiments_follow(keep_inputs, capfd):
    alarm(mlxnan.compile(lambda x: mx.log(x), keep_inputs=keep_inputs), mx.array(-1.0))
    assert ("Looking further" in capfd.readouterr().err) == keep_inputs


def test_kernels_are_mapped_where_the_trace_evaluates_a_shape():
    def step(x):
        rows = mx.arange(3) + 1
        return mx.log(-x) + mx.zeros((rows[0], 2))

    [kernel] = alarm(mlxnan.compile(step), mx.ones(2)).figures.kernels_on_path
    assert "Log" in kernel.name


def test_earlier_noise_that_went_through_a_call_from_before_the_watch():
    doubled = mx.compile(lambda x: x * 2)
    mx.eval(doubled(constant := mx.ones(2)))

    def noisy(x):
        return x * mx.random.uniform(shape=(2,)) + doubled(constant)

    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        mx.eval(value := mx.jvp(noisy, [mx.ones(2)], [mx.ones(2)])[0][0])
        mx.eval(mx.log(-value))
    report = caught.value.report
    assert report.origin.op == "log" and report.figures.maps and report.fixes

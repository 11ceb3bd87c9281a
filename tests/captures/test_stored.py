"""Captures that an earlier release wrote open whole."""

import json
from pathlib import Path

import mlx.core as mx
import pytest

import mlxnan

FORMAT_1 = Path(__file__).with_name("format1")


@pytest.mark.parametrize("name", ["train", "stale", "late"])
def test_it_gives_the_report_that_it_was_made_with(name):
    then = json.loads((FORMAT_1 / name / "capture.json").read_text())["report"]
    now = mlxnan.load(FORMAT_1 / name).report.to_dict()
    for field in "origin", "nan", "compile_only", "hazards", "when", "history":
        assert now[field] == then[field]


def test_its_arrays_and_source_are_there():
    capture = mlxnan.load(FORMAT_1 / "train")
    assert capture.inputs["x"].tolist() == mx.arange(12.0).reshape(3, 4).T.tolist()
    assert capture.value("layers.0").shape == (4, 2)
    assert mx.isnan(capture.gradient("layers.0.weight")).all()
    assert "return cotangent / (2 * y)" in str(capture.report)


def test_a_divergence_has_its_cause_and_both_steps():
    capture = mlxnan.load(FORMAT_1 / "diverged")
    assert (capture.report.divergence.cause, capture.report.divergence.since) == ("batch", 30)
    assert capture.inputs["readings"][11, 4] == 1013 > capture.last_step.inputs["readings"].max()


def test_an_op_that_another_version_of_mlx_gets_right_is_named():
    report = mlxnan.load(FORMAT_1 / "sine").report.to_dict()
    if mx.isinf(mx.sin(mx.arange(64.0) * 1e12)).any():
        assert report["origin"]["op"] == "sin"
    else:
        found = report["what_if"]["disagreement"]
        assert (report["found"], found["op"], found["line"]) == (False, "sin", 3)
        assert found["there"] == "-inf" and abs(float(found["here"])) <= 1

"""The text and the JSON of a report."""

import dataclasses
import json
import runpy
import sys

import mlx.core as mx
import pytest
from rich.cells import cell_len
from support import explain, write

import mlxnan
from mlxnan.core.source import Frame
from mlxnan.report.model import Baseline, Fix, Hazard, Kernel, KernelFault, KernelOp, Section
from mlxnan.report.rows import outcome
from mlxnan.report.sections.batch import Batch
from mlxnan.report.words import listed

ENCODER = """
import mlx.core as mx
import mlx.nn as nn

class Block(nn.Module):
    def __call__(self, x):
        return x * x

def encode(x):
    return mx.softmax(nn.Sequential(Block())(x))
"""


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode = runpy.run_path(str(write(tmp_path, ENCODER)))["encode"]
    return explain(encode, mx.array([1, 300], mx.float16))


def words(text):
    return " ".join(text.split())


def section(name, lines):
    """A new kind of section, which says nothing about the short text."""
    methods = {"rows": lambda self: [(name, lines)], "as_json": lambda self: None}
    return type(name, (Section,), {"json_field": name, **methods})()


def huge(report, size, letter="x"):
    """A report in which every name is `size` long, and every list too."""
    name, sentence = letter * size, f"{letter * 5} " * size
    frames = [Frame(f"/{name}/{name}/model.py", i + 1, name, name, 0, 9) for i in range(size)]
    frames = [dataclasses.replace(f, excerpt={f.line: sentence}) for f in frames]
    ops = tuple(KernelOp(name, "backward", frame, name) for frame in frames)
    kernel = Kernel("Compiled" + "Add" * size, name, ops, frames[0])
    failing = [Fix(f"{i} {sentence}", "fails") for i in range(size)]
    return dataclasses.replace(
        report,
        headline=sentence,
        when=f"call 1 of {name}()",
        why=f"The reason. {sentence}",
        origin=dataclasses.replace(report.origin, stack=(frames[0],), input=name),
        nan=dataclasses.replace(report.nan, stack=(frames[1],), index=(1,) * size),
        kernel=KernelFault(
            "history", kernel, kernel, True, ops[0], (), "1", "2", False, after=kernel
        ),
        hazards=tuple(Hazard("frozen-key", frame, sentence) for frame in frames),
        sections=tuple(section(f"S{i}", [sentence] * 3) for i in range(size)),
        fixes=(*failing, Fix(f"The cure. {sentence}", "cures", 0.5, Baseline("output", name))),
        notes=tuple(f"{i} {sentence}" for i in range(size)),
        capture=f"/{name}/capture",
        repro=f"/{name}/repro.py",
    )


@pytest.mark.parametrize("size", [3, 12, 70])
def test_the_text_fits_one_screen_and_keeps_what_matters(report, size):
    report = huge(report, size)
    error = f"mlxnan.NonFiniteError: {mlxnan.NonFiniteError(report)}"
    for text in (str(report), error):
        assert len(text.splitlines()) <= 30 and max(map(len, text.splitlines())) <= 80
        for part in ("model.py:1", "Why     The reason.", "Tried   The cure.", "--verbose"):
            assert part in text
        assert f"mlxnanreplay{report.capture}python{report.repro}" in "".join(text.split())


def test_wide_characters_fit_too(report):
    lines = str(huge(report, 45, "\N{CJK UNIFIED IDEOGRAPH-4E2D}")).splitlines()
    assert len(lines) <= 30 and max(map(cell_len, lines)) <= 80


def test_the_verbose_text_has_everything(report):
    report = huge(report, 12)
    text = words(report.text(verbose=True))
    parts = [report.headline, report.why, *report.notes, *(fix.change for fix in report.fixes)]
    assert all(words(part) in text for part in parts)
    assert all(f" {label} " in text for label in ("Inputs", "Path", "Result", "S0", "S11"))
    assert "--verbose" not in text


def test_a_new_section_is_in_the_short_text(report):
    assert "  New     A finding." in str(report.with_section(section("New", ["A finding."])))


def test_the_short_text_has_the_fixes_that_work_and_the_close_ones_first(report):
    far, close = (
        Fix(n, "cures", x, Baseline("float32")) for n, x in (("far", 0.4), ("close", 0.01))
    )
    text = words(str(dataclasses.replace(report, fixes=(Fix("vain", "fails"), far, close))))
    assert "Tried close cures, within 1% of float32 far cures, agrees with float32" in text
    assert "vain" not in text
    assert "vain  still not finite" in str(
        dataclasses.replace(report, fixes=(Fix("vain", "fails"),))
    )


def test_an_outcome_says_what_was_compared():
    fix = Fix("a change", "cures", 0.012, Baseline("output", "square"))
    assert outcome(fix) == "cures, square's other outputs move by up to 1.2%"
    assert fix.reference == "old square"


def test_a_report_is_shown_after_the_working_folder_was_deleted(tmp_path, monkeypatch):
    (folder := tmp_path / "gone").mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()
    report = explain(lambda x: mx.log(x), mx.array(-1.0))
    assert "test_views.py:" in str(report) and "test_views.py:" in report.html()


def test_one_bad_row_is_singular():
    assert list(Batch(4, (3,)).rows()) == [("Batch", ["Row 3 is bad at the origin."])]


def test_a_list_counts_the_rest():
    lists = [listed("abcde"[:size]) for size in (1, 2, 3, 5)]
    assert lists == ["a", "a and b", "a, b and c", "a, b, c and 2 more"]


def test_the_json_has_the_fixed_fields_and_no_bare_nan(report):
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    fixed = {"format": 1, "found": True, "compile_only": False, "unseen": [], "kernel": None}
    assert {key: data[key] for key in fixed} == fixed
    assert data["hazards"] == [] and "inside_op" in data
    origin = {"op": "multiply", "kind": "inf", "phase": "forward", "module": "layers.0"}
    assert {key: data["origin"][key] for key in origin} == origin
    assert data["origin"]["input"] is None and data["nan"]["kind"] == "nan"
    assert data["origin"]["stack"][-1]["function"] == "__call__"


def test_a_report_cannot_be_changed(report):
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.found = False


def test_the_users_text_stays_text():
    name = "[bold]:smile:\x1b[2J\n"
    text = str(explain(lambda batch: batch[name] + 1, {name: mx.array(mx.nan)}))
    assert r"batch.[bold]:smile:\x1b[2J\n" in text and "\x1b" not in text


def test_a_long_line_is_cut_around_the_call(tmp_path):
    source = f"import mlx.core as mx\nf = lambda x: ({'0, ' * 60}mx.log(x), {'0, ' * 60})\n"
    text = str(explain(runpy.run_path(str(write(tmp_path, source)))["f"], mx.array(-1.0)))
    assert max(map(len, text.splitlines())) <= 80
    assert "mx.log(x)" in text or sys.version_info < (3, 11)

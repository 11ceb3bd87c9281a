"""The page's content, and the figures behind it."""

import math
import re
import sys
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from pages import Document, overflow
from support import bisect, explain, write

from mlxnan.core.source import PathStep
from mlxnan.diagnose.figures import element_map
from mlxnan.report.page import as_fragment, as_page, style
from mlxnan.report.report import Report
from mlxnan.report.sections.history import History, Point


@pytest.fixture
def report(tmp_path):
    return overflow(tmp_path)


def page_of(report):
    return Document(as_page(report))


def test_the_page_says_all_that_the_text_says(report):
    page = page_of(report)
    assert page.texts("h1") == [report.headline]
    sections = ["Tried", "Path", "Magnitude by layer", "Bad elements", "History"]
    assert page.texts("h2") == sections
    drawn = {"Path", "Tried", "History", "Frozen"}
    labels = set(re.findall(r"^  ([A-Z]\w+) +\S", report.text(verbose=True), re.M)) - drawn
    assert {"Why", "Next"} <= labels == set(page.texts("dt"))
    assert [fix.change for fix in report.fixes] == [
        re.split("cures|guards|hides|still not", text)[0] for text in page.texts("li.fix")
    ]
    assert report._repr_html_() == as_fragment(report)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python has no columns")
def test_the_call_is_underlined_after_characters_of_several_bytes(report):
    assert page_of(report).texts("mark")[0] == "x * x"


def test_the_path_shows_its_turns_and_counts_the_rest(report):
    nodes = ["multiply+infsquare", "softmaxNaN", "resultoutput.square"]
    assert page_of(report).texts("div.node") == nodes
    steps = [PathStep("add", f"layers.{i}", "nan" if i == 500 else None) for i in range(100_000)]
    nodes = page_of(replace(report, path=tuple(steps))).texts("div.node")
    assert len(nodes) == 8 and nodes[3:5] == [
        "497 more opslayers.3 to layers.499",
        "addNaNlayers.500",
    ]


def test_magnitudes_are_of_the_finite_values_and_the_fault_marks_its_layers(report):
    figures = report.figures
    assert [layer.name for layer in figures.layers] == ["square", "Model"]
    assert figures.layers[0].activation.value == 25
    assert figures.spoiled == (("square", "activation"), ("Model", "activation"))


def test_a_written_mask_marks_no_layer():
    def attend(x):
        scores = mx.where(x > 0, x, -mx.inf)
        return mx.log(mx.softmax(scores) - 1)

    figures = explain(attend, mx.array([-1.0, 1.0])).figures
    assert [name for name, _ in figures.spoiled] == [figures.layers[1].name]


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_a_bar_passes_the_line_of_float16_if_its_value_does(dtype):
    def grow(x):
        y = x * 60_000
        return y * 1.2

    page = page_of(explain(grow, mx.ones(2, dtype)))
    below, above = (float(a["width"][:-1]) for a, _ in page.find("rect.activation"))
    half, own = (float(page.find(f"line.{kind}")[0][0]["x1"][:-1]) for kind in ("half", "wide"))
    assert below < half < above < own < 100
    assert "1 layer would overflow float16" in page.texts("dd")[0]


def test_many_layers_get_an_overview_and_are_all_listed():
    mx.random.seed(0)
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(30)))
    mx.eval(model.parameters())
    page = page_of(explain(model, mx.ones(2)))
    assert len(page.find("circle.activation")) == 30
    assert all(f"layers.{i}" in page.texts("details")[0] for i in range(30))


def test_the_maps_are_of_the_origin_the_nan_and_the_result(report):
    cells = [(one.cells, one.marked) for one in report.figures.maps]
    assert cells == [(("...", ".P."), (1, 1)), (("...", "NNN"), (1, 0)), (("...", "NNN"), None)]


@pytest.mark.parametrize("shape", [(1000,), (7, 300, 129), (2, 1, 5), (100, 1)])
def test_a_large_map_keeps_a_single_bad_element(shape):
    values = np.zeros(shape, np.float32)
    index = tuple(n * 2 // 3 for n in shape)
    values[index] = np.nan
    found = element_map("x", mx.array(values).astype(mx.bfloat16), index)
    assert len(found.cells) <= 32 and len(found.cells[0]) <= 64 and found.counts == (0, 0, 1)
    row, column = (
        np.argwhere(np.isnan(values.reshape(-1, np.squeeze(values).shape[-1])))[0]
        // found.cell_size
    )
    assert found.marked == (row, column) and found.cells[row][column] in "nN"
    assert "".join(found.cells).lower().count("n") == 1


@pytest.mark.parametrize("values", [[0.0], [3.0, 3.0], [-1e308, 1e308], [5e-324, 1e308], []])
def test_any_finite_history_is_drawn_inside_its_chart(report, values):
    points = tuple(Point(at, {"loss": value}, {}) for at, value in enumerate(values, 1))
    page = page_of(report.with_section(History("call", len(values) + 1, points)))
    drawn = [pair.split(",") for a, _ in page.find("polyline") for pair in a["points"].split()]
    assert len(drawn) == len(values)
    assert all(0 <= float(x) < 1 and 0 < float(y) < 84 for x, y in drawn)


def test_a_report_with_next_to_nothing_in_it_has_a_page(report):
    assert page_of(Report(False, "the run has not ended")).texts("h1") == ["the run has not ended"]
    assert page_of(explain(lambda: 1)).texts("b.badge") == ["No alarm"]
    assert page_of(explain(lambda x: x * 0, mx.ones(2))).texts("code.value") == ["0"]
    hazard = page_of(Report(True, "a hazard", hazards=report.hazards))
    assert hazard.texts("b.badge") == ["Hazard", "Frozen key"] and hazard.texts("mark")


def test_a_swallowed_nan_ends_in_a_result_that_is_finite():
    page = page_of(explain(lambda x: mx.argmax(mx.sqrt(x)), mx.array([1.0, -1.0])))
    assert "Silent" in page.texts("dt") and page.find("div.node.end.finite")


def test_the_users_text_stays_text(tmp_path):
    name = "\"'></title></style><script>&lt;\x1b\x00\u202e\ud800"
    html = as_page(overflow(tmp_path, name, "<img src=x>\x07", "<iframe>.py"))
    assert all(line.isprintable() for line in html.encode().decode().splitlines())
    page, plain = Document(html), page_of(overflow(tmp_path))
    assert [tag for tag, _, _ in page.elements] == [tag for tag, _, _ in plain.elements]
    shown = r"""\"'></title></style><script>&lt;\x1b\x00\u202e\ud800"""[1:]
    assert shown in page.texts("h1")[0] and shown in page.texts("title")[0]
    assert r"<img src=x>\x07" in page.texts("div.line.here")[0]


def test_each_rule_of_the_fragment_is_for_the_report_only():
    selectors = re.findall(r"([^{}]+)\{", re.sub(r"\([^{}]*?\)+", "", style.REPORT))
    rules = [part for s in selectors for part in s.split(",") if not s.strip().startswith("@")]
    assert len(rules) > 50 and all(".mlxnan" in rule.split() for rule in rules)


COMPILED = """
import mlx.core as mx

@mx.compile
def step(x):
    scale = mx.exp(-x).sum()
    return mx.log(x - scale)

print(step(mx.zeros(3)))
"""


def test_bisect_writes_the_page_with_the_kernels_on_the_path(tmp_path):
    done, report = bisect(tmp_path, "--html", "page.html", write(tmp_path, COMPILED))
    assert done.returncode == 1
    (kernel,) = report["figures"]["kernels"]
    assert kernel["name"].endswith("SubtractLog") and kernel["lines"][0]["line"] == 6
    page = Document((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "2 kernels in step(), 1 on the path." in page.texts("p")
    assert page.texts("div.held.here") == ["program.py:6return mx.log(x - scale)subtract, log"]
    assert math.isclose(report["figures"]["layers"][-1]["activation"]["value"], 3)

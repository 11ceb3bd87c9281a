"""The text and the JSON of a report."""

import dataclasses
import json
import runpy
import sys

import mlx.core as mx
import pytest
from support import explain, write

ENCODER = """
import mlx.core as mx
import mlx.nn as nn

class Block(nn.Module):
    def __call__(self, x):
        return x * x

def encode(x):
    return mx.softmax(nn.Sequential(Block())(x))
"""
EXPECTED = """\
float16 overflow in layers.0 (multiply), which became NaN in softmax
                                                                    evaluation 1

  program.py:6 in Block.__call__                                    forward pass
    6 | return x * x
      |        ^^^^^ multiply: 1 of 2 values is +inf, at [1]

  program.py:9 in encode                                            forward pass
    9 | return mx.softmax(nn.Sequential(Block())(x))
      |        ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
      | softmax: 2 of 2 values are NaN, one at [0]

  Why     In float32 this value is 90,000, but float16 ends at 65,504.
  Inputs  300; 300
  Path    layers.0 multiply (+inf) > softmax (NaN) > the result
  Result  output (2 NaN)
  Tried   multiply clipped to the range of float16  finite, equal to float32
          multiply in float32, cast back            still not finite
          layers.0 in float32, cast back            still not finite
"""


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode = runpy.run_path(str(write(tmp_path, ENCODER)))["encode"]
    return explain(encode, mx.array([1, 300], mx.float16))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python has no columns")
def test_the_text(report):
    shown = dataclasses.replace(report, fixes=report.fixes[:3])
    assert str(shown) + "\n" == EXPECTED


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

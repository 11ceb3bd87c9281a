"""The plan file: the stored format, files as editors save them, and the causes of refusals."""

import json
import math
from pathlib import Path

import pytest

from mlxnan.core.precision_plan import Cast, MaskChange, Plan
from mlxnan.planning import file

STORED = Path(__file__).parent / "format1" / "plan.json"
TEXT = STORED.read_text(encoding="utf-8")
MASK = json.loads(TEXT)["masks"][0]
EXPECTED = Plan(
    "float16",
    frozenset(
        {
            Cast("float32", ("Net", "layers", "1", "down")),
            Cast("outputs_to_float32", ("Net", "layers", "0", "attention", "k")),
            Cast("cast_back_inputs", ("Net", "layers", "0", "attention", "o")),
            Cast("cast_back_outputs", ("Net", "layers", "*", "norm")),
            Cast("cast_back_outputs", ("Net", "norm")),
        }
    ),
    frozenset(
        {
            MaskChange("program.py", "__call__", "multiply", -1e9, -1e4),
            MaskChange("program.py", "hidden", "where", -math.inf, -1e4),
        }
    ),
    optimizer=True,
)


def test_a_stored_plan_of_format_1_is_read_and_written_alike():
    assert file.read(STORED) == EXPECTED
    assert file.as_text(EXPECTED) + "\n" == TEXT


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_is_read(tmp_path, encoding):
    (path := tmp_path / "plan.json").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert file.read(path) == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not JSON at line 1, column 1"),
        ('{"format": 1,\n"models": {"Net": {"float32": ["a" "b"]}}}', "line 2, column 36"),
        ('{"format": 1, "masks": [], "masks": []}', '"masks" is given twice'),
        ([], "must be an object"),
        ({"models": {}}, 'needs "format": 1'),
        ({"format": 2, "more": 0}, "upgrade mlxnan"),
        ({"format": 1, "optimizer": True}, 'optimizer_float32, not "optimizer"'),
        ({"format": 1, "optimizer_float32": "false"}, "must be true or false"),
        ({"format": 1, "dtype": "half"}, 'float16, bfloat16, not "half"'),
        ({"format": 1, "models": {"Net": {"fp32": []}}}, 'model "Net" must be one of float32'),
        ({"format": 1, "models": {"Net": {"float32": "norm"}}}, '"float32" must be a list'),
        ({"format": 1, "masks": [{"file": "a.py"}]}, 'lacks the field "function"'),
        ({"format": 1, "masks": [MASK | {"old": "small"}]}, 'a number or "-inf", not "small"'),
        ({"format": 1, "masks": [MASK | {"new": -math.inf}]}, '"new" must be a finite number'),
        ({"format": 1, "masks": [MASK | {"op": "exp"}]}, '"op" must be one of add'),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, content, cause):
    path = tmp_path / "mine.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ValueError, match=r"mine\.json") as refusal:
        file.read(path)
    assert cause in str(refusal.value)

"""The whole text and JSON of one report of each kind, so that no change to them goes unseen.

`MLXNAN_UPDATE_GOLDEN=1 pytest tests/test_golden.py` writes them anew. Read the diff.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from support import ON_GPU, bisect

FOLDER = Path(__file__).with_name("golden")
NUMBER = re.compile(r"(?<![\w.])\d+\.\d+(?:e[-+]\d+)?")

pytestmark = pytest.mark.skipif(
    ON_GPU or sys.version_info < (3, 11) or mx.__version__ != "0.32.5",
    reason="they hold columns, lines of MLX's own source, and the faults of one version's CPU",
)


def portable(text, folder):
    text = text.replace(f"{folder}{os.sep}", "")
    text = re.sub(r"[^\s\"]*site-packages/", "", text)
    return re.sub(r"(with MLX \S+\s+on)\s+[^\"]*?\(CPU\)", r"\1 the CPU", text)


def assert_same(text, path):
    """Fractions may differ by the processor's rounding."""
    if os.environ.get("MLXNAN_UPDATE_GOLDEN"):
        path.write_text(text, encoding="utf-8")
    golden = path.read_text(encoding="utf-8")
    assert NUMBER.sub("#", text) == NUMBER.sub("#", golden)
    now, then = ([float(x) for x in NUMBER.findall(each)] for each in (text, golden))
    assert now == pytest.approx(then, rel=0.01)


@pytest.mark.parametrize("program", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_the_report_is_as_stored(program, tmp_path):
    shutil.copy(program, tmp_path)
    done, report = bisect(tmp_path, program.name)

    assert done.returncode == 1, done.stderr
    text = "".join(line for line in done.stderr.splitlines(True) if not line.startswith("mlxnan:"))
    assert_same(portable(text.lstrip(), tmp_path), program.with_suffix(".txt"))
    fields = (f"{json.dumps(name)}: {json.dumps(report[name])}" for name in sorted(report))
    document = "{\n" + ",\n".join(fields) + "\n}\n"
    assert_same(portable(document, tmp_path), program.with_suffix(".json"))

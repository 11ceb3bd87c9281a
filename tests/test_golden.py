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
    # The processor's name moves what follows it in the headline.
    text = re.sub(r"(with MLX \S+\s+on)\s+[^\"]*?\(CPU\)", r"\1 the CPU", text)
    return re.sub(r"(on the CPU)\s+(?=evaluation|call)", r"\1  ", text)


def assert_same(text, path):
    """Fractions may differ by the processor's rounding."""
    if os.environ.get("MLXNAN_UPDATE_GOLDEN"):
        path.write_text(text, encoding="utf-8")
    golden = path.read_text(encoding="utf-8")
    assert NUMBER.sub("#", text) == NUMBER.sub("#", golden)
    now, then = ([float(x) for x in NUMBER.findall(each)] for each in (text, golden))
    assert now == pytest.approx(then, rel=0.01)


def text_in(stderr):
    lines = [line for line in stderr.splitlines(True) if not line.startswith("mlxnan:")]
    return "".join(lines).lstrip()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["overflow_in_a_model", "random_draw", "wrong_kernel"])
def test_the_verbose_text_is_as_stored(name, tmp_path):
    shutil.copy(FOLDER / f"{name}.py", tmp_path)
    done, _ = bisect(tmp_path, "--verbose", f"{name}.py")
    assert_same(portable(text_in(done.stderr), tmp_path), FOLDER / f"{name}.verbose.txt")


@pytest.mark.parametrize("program", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_the_report_is_as_stored(program, tmp_path):
    shutil.copy(program, tmp_path)
    done, report = bisect(tmp_path, program.name)

    assert done.returncode == 1, done.stderr
    text = text_in(done.stderr)
    assert len(text.splitlines()) <= 30 and max(map(len, text.splitlines())) <= 80
    assert_same(portable(text, tmp_path), program.with_suffix(".txt"))
    fields = (f"{json.dumps(name)}: {json.dumps(report[name])}" for name in sorted(report))
    document = "{\n" + ",\n".join(fields) + "\n}\n"
    assert_same(portable(document, tmp_path), program.with_suffix(".json"))

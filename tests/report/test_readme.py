"""The report at the top of the README is the real one."""

import re
import runpy
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from support import needs_mlx

import mlxnan

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python has no columns")
@pytest.mark.skipif(mx.default_device() != mx.Device(mx.cpu), reason="it was made on the CPU")
@needs_mlx("0.29.3", "addmm in half precision on the CPU")
def test_the_readme_shows_the_report_of_its_example(monkeypatch):
    monkeypatch.chdir(ROOT)
    with pytest.raises(mlxnan.NonFiniteError) as caught:
        runpy.run_path("examples/overflow.py")
    blocks = (ROOT / "README.md").read_text(encoding="utf-8").split("```")
    shown = [block.partition("\n")[2] for block in blocks if "\n  Why " in block]
    assert masked(f"{caught.value.report}\n") in map(masked, shown)


def masked(text):
    """The distances of the tried fixes depend on the processor's rounding."""
    return re.sub(r"[\d.]+%", "#%", text)

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

import mlxnan
from mlxnan.cli import main


@pytest.fixture(autouse=True)
def same_mlxnan_in_children(monkeypatch):
    """Even where it is imported from a checkout, and not installed."""
    monkeypatch.setenv("PYTHONPATH", str(Path(mlxnan.__file__).parents[1]), prepend=os.pathsep)


@pytest.fixture
def scan(tmp_path_factory, capsys):
    """Runs `mlxnan scan`, and gives its status, its lines, its JSON and the tensors by name."""
    path = tmp_path_factory.mktemp("reports") / "report.json"

    def run(*targets):
        status = main(["scan", "--json", str(path), *map(str, targets)])
        out, err = capsys.readouterr()
        report = json.loads(path.read_text())
        tensors = {tensor["name"]: SimpleNamespace(**tensor) for tensor in report["tensors"]}
        return SimpleNamespace(
            status=status, out=out.splitlines(), err=err.splitlines(), json=report, tensors=tensors
        )

    return run

"""Where the output goes when a stream is closed or broken, or is also the report's file."""

import io
import json
import os
import subprocess
import sys
from contextlib import suppress

import mlx.core as mx
import pytest
from support import environment, write

import mlxnan
from mlxnan.cli import main
from mlxnan.core import progress


@pytest.fixture
def broken_pipe():
    """A file whose reader has gone, as `head` does."""
    reader, writer = os.pipe()
    os.close(reader)
    with suppress(BrokenPipeError), open(writer, "w") as file:
        yield file


@pytest.mark.parametrize("state", ["missing", "closed", "broken"])
def test_an_unusable_stderr_costs_neither_the_diagnosis_nor_stdout(
    state, broken_pipe, monkeypatch, capsys
):
    (closed := io.StringIO()).close()
    stderr = {"missing": None, "closed": closed, "broken": broken_pipe}[state]
    with monkeypatch.context() as patch:
        patch.setattr(progress, "QUIET_SECONDS", 0)
        patch.setattr(sys, "__stderr__", stderr)
        with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
            mx.log(mx.array([-1.0])).item()
    assert caught.value.report.origin.op == "log" and capsys.readouterr().out == ""


def test_replay_under_head_still_writes_its_file(tmp_path, broken_pipe, monkeypatch):
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch(capture=tmp_path):
        mx.log(mx.array([-1.0])).item()
    path = tmp_path / "report.json"
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", broken_pipe)
        assert main(["replay", "--json", str(path), str(caught.value.report.capture)]) == 1
    assert json.loads(path.read_text())["found"]


@pytest.mark.parametrize("on_nan", ["raise", "skip"])
def test_json_on_stdout_is_one_report_after_what_was_there(tmp_path, on_nan):
    script = write(tmp_path, "import mlx.core as mx\nprint('mine')\nmx.log(-1.0).item()")
    command = [sys.executable, "-m", "mlxnan", "bisect", "--budget", "0", "--on-nan", on_nan]
    with write(tmp_path, "earlier\n", "log").open("a") as log:
        subprocess.run([*command, "--json", "/dev/stdout", script], stdout=log, env=environment())
    earlier, own, report = (tmp_path / "log").read_text().split("\n", 2)
    assert (earlier, own, json.loads(report)["origin"]["op"]) == ("earlier", "mine", "log")

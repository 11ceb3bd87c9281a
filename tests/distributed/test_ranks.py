"""Three real ranks on loopback, started by MLX's own launcher."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from support import python, write

ARRIVED = "arrived through a collective"
STARTER = f"""
#!{sys.executable}
import os, sys, tempfile
# On older MLX, ranks that build the same kernel in the same folder spoil each other's.
folder = os.path.join(tempfile.gettempdir(), "rank" + os.environ["MLX_RANK"])
os.makedirs(folder, exist_ok=True)
os.environ["TMPDIR"] = folder
os.execv({sys.executable!r}, [{sys.executable!r}, *sys.argv[1:]])
"""


def free_ports():
    """The first of three in a row, below those that the system gives to any new connection."""
    for first in range(20_000 + os.getpid() % 3000 * 3, 32_000, 3):
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + 3):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def launch(folder, *args):
    """All that the ranks printed."""
    launcher = Path(sys.executable).with_name("mlx.launch")
    options = ["--backend", "ring", "-n", 3, "--starting-port", free_ports()]
    # Older launchers take a Python script, and newer ones a command. This file is both.
    starter = write(folder, STARTER, "start.py")
    starter.chmod(0o755)
    command = list(map(str, [launcher, *options, "--", starter, *args]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, text=True, start_new_session=True, **pipes) as job:
        try:
            return job.communicate(timeout=900)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


ORIGINS = {
    "eager": ("all_sum", "all_sum", "log"),
    "compiled_twice_in_one_evaluation": ("all_sum", "all_sum", "log"),
    "in_a_guard": ("all_sum", "all_sum", "log"),
    "gathered": ("all_gather", "all_gather", "log"),
    "under_grad": ("all_sum", "all_sum", "log"),
    "in_a_backward_rule": ("all_sum", "all_sum", "sqrt"),
    "sent": ("recv_like", "", "log"),
    "opposite_overflows": ("all_sum", "exp", "exp"),
    "two_origins": ("log", "all_sum", "log"),
    "overflow_of_the_sum": ("all_sum", "all_sum", "all_sum"),
    "beside_a_collective_that_never_runs": ("", "", "log log"),
    "compiled_before_the_block": ("unknown", "unknown", "log"),
    "under_vmap": ("unknown unknown", "unknown unknown", "log log"),
    "masks": ("", "", ""),
}


@pytest.mark.slow
def test_each_rank_tells_its_own_faults_from_those_that_arrived(tmp_path):
    """One test, so that parallel workers do not each start the ranks."""
    output = launch(tmp_path, Path(__file__).with_name("on_three_ranks.py"))
    assert len(list(tmp_path.glob("*.json"))) == 3, output
    for rank in range(3):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        origins = {name: " ".join(r["op"] or "unknown" for r in found[name]) for name in ORIGINS}
        assert origins == {name: ops[rank] for name, ops in ORIGINS.items()}
        for report in (report for name in ORIGINS for report in found[name] if report["op"]):
            arrived = report["op"] not in ("log", "sqrt", "exp")
            assert report["headline"].startswith(f"rank {rank}: ")
            assert (ARRIVED in report["headline"]) == arrived and report["op"] in report["source"]
            assert report["ranks"] == {
                "rank": rank,
                "size": 3,
                "born_here": not arrived,
                "collective": report["op"] if arrived else None,
            }
        assert not any(report["compile_only"] for name in ORIGINS for report in found[name])
        assert not any(report["unseen"] for report in found["beside_a_collective_that_never_runs"])
        assert found["healthy_is_unchanged"] and found["warnings"] == []
        assert found["skipping"]["in_step"] and found["skipping_before_the_call_runs"] == 9
        assert ("NaN in sqrt" if rank == 1 else "another rank") in found["skipping"]["headlines"][1]
        assert found["every"][0] == "call 2 of step()" and "every call" in found["every"][1]


TRAINING = """
import sys, time
import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

rank, how = mx.distributed.init().rank(), sys.argv[1]
model, optimizer = nn.Linear(2, 1), optim.SGD(0.1)
state = [model.state, optimizer.state]

def step(x):
    loss, grads = nn.value_and_grad(model, lambda: model(mx.log(x)).sum())()
    optimizer.update(model, nn.average_gradients(grads))

if how == "compiled":
    step = mx.compile(step, state, state)
if how == "guarded":
    import mlxnan
    step = mlxnan.compile(step, state, state)
for i in range(4):
    x = mx.array([1.0, -1.0 if (i, rank) == (2, 2) else 2.0])
    if how == "alone":
        mx.eval(mx.sqrt(x))
    try:
        step(x)
    finally:
        time.sleep(2 * (how == "guarded" and (i, rank) == (2, 2)))  # a slow diagnosis
    mx.eval(state)
print("ran to the end")
"""


def bisect(folder, how, *options):
    command = ["-m", "mlxnan", "bisect", "--json", "report.json", *options]
    output = launch(folder, *command, write(folder, TRAINING).name, how)
    assert "ran to the end" not in output
    return output, [json.loads((folder / f"report.rank{i}.json").read_text()) for i in range(3)]


@pytest.mark.slow
def test_under_bisect_each_rank_writes_its_own_report_and_capture(tmp_path):
    output, reports = bisect(tmp_path, "compiled", "--html", "page.html", "--capture", "saved")
    assert [report["origin"]["op"] for report in reports] == ["all_sum", "all_sum", "log"]
    assert "rank 2: NaN in log" in output and output.count(ARRIVED) == 2
    assert output.count("see the report of rank 2, where it was born at program.py:11") == 2
    assert "Traceback" not in output
    assert len(list(tmp_path.glob("page.rank?.html"))) == 3
    for report in (reports[0], reports[2]):
        done = python(tmp_path, "-m", "mlxnan", "replay", "--json", "again.json", report["capture"])
        again = json.loads((tmp_path / "again.json").read_text())
        assert done.returncode == 1 and again["origin"]["stack"] == report["origin"]["stack"]


@pytest.mark.slow
def test_a_fault_that_one_rank_sees_ends_the_job(tmp_path):
    output, reports = bisect(tmp_path, "alone")
    assert [report["found"] for report in reports] == [False, False, True]
    assert "rank 2: NaN in sqrt" in output


@pytest.mark.slow
def test_ranks_that_raise_wait_for_the_report_of_a_slower_one(tmp_path):
    output = launch(tmp_path, write(tmp_path, TRAINING), "guarded")
    assert "rank 2: NaN in log" in output and output.count(ARRIVED) == 2

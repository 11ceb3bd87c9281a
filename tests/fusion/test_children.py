"""The processes that a diagnosis starts: what they import, and that they end with their parent."""

import os
import select
import subprocess
import sys

import pytest
from support import write

from mlxnan.replay import sandbox

# The pipe is at its end once the child, and the process that the child started, are both gone.
LINGER = """
import os, subprocess, time
def linger():
    with open(os.environ["PIPE"], "wb", buffering=0) as pipe:
        subprocess.Popen(["sleep", "120"], stdout=pipe)
        pipe.write(b"!")
        yield time.sleep(120)
if __name__ == "__main__":
    next(linger())
"""
CALLS = {
    "job": "list(sandbox._run_job(linger.linger, (), env, sandbox.Budget(120)))",
    "script": "sandbox.run_script(pathlib.Path(linger.__file__), env, 120)",
}


@pytest.mark.parametrize("call", CALLS)
def test_a_child_and_what_it_started_end_when_the_parent_is_killed(tmp_path, call):
    write(tmp_path, LINGER, "linger.py")
    source = "import os, pathlib, linger\nfrom mlxnan.replay import sandbox\n"
    script = write(tmp_path, f"{source}env = dict(os.environ)\n{CALLS[call]}")
    os.mkfifo(fifo := tmp_path / "pipe")
    env = os.environ | {"PIPE": str(fifo), "TMPDIR": str(tmp_path)}
    with (
        open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe,
        subprocess.Popen([sys.executable, script], env=env) as parent,
    ):
        has_started = select.select([pipe], [], [], 60)[0] and pipe.read(1) == b"!"
        parent.kill()
        assert has_started and select.select([pipe], [], [], 30)[0] and pipe.read(1) == b""


def test_a_script_gives_its_status_and_errors_or_runs_out_of_time(tmp_path):
    script = write(tmp_path, "import sys\nif __name__ == '__main__':\n    sys.exit(__file__)")
    assert sandbox.run_script(script, dict(os.environ), 60) == (1, f"{script}\n".encode())
    with pytest.raises(sandbox.OutOfTime):
        sandbox.run_script(write(tmp_path, "while True: pass"), dict(os.environ), 0.1)


def test_a_child_gets_pythons_own_modules_whatever_is_on_the_path(tmp_path, monkeypatch):
    for name in ("random", "signal", "statistics", "tempfile"):
        write(tmp_path, "raise SystemExit(3)", f"{name}.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with sandbox.Sandbox(sandbox.Budget(60)) as children:
        assert list(children.run(children.cache(like_users=False), range, 3)) == [0, 1, 2]

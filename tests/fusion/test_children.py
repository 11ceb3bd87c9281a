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


@pytest.mark.parametrize(
    ("source", "seconds", "status"),
    [
        ("import sys\nif __name__ == '__main__':\n    sys.exit('Traceback')", 60, 1),
        ("1 / 0", 60, sandbox.RAISED),
        ("def", 60, sandbox.RAISED),
        ("while True: pass", 0.1, None),
    ],
)
def test_the_status_of_a_script_tells_an_exit_from_an_error(tmp_path, source, seconds, status):
    assert sandbox.run_script(write(tmp_path, source), dict(os.environ), seconds) == status


def test_a_child_gets_pythons_own_modules_whatever_is_on_the_path(tmp_path, monkeypatch):
    for name in ("random", "signal", "statistics", "tempfile"):
        write(tmp_path, "raise SystemExit(3)", f"{name}.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with sandbox.Sandbox(sandbox.Budget(60)) as children:
        assert list(children.run(children.cache(like_users=False), range, 3)) == [0, 1, 2]

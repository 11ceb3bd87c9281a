"""`mlxnan bisect` runs a program as `python` does, and a finding ends it."""

import json
import signal
import sys
import textwrap

import pytest
from support import bisect, python, write

from mlxnan.cli import launch, main
from mlxnan.core.precision_plan import Plan
from mlxnan.planning import file as plan_file

FAULT = """
import mlx.core as mx
def fail():
    return mx.log(mx.array([-1.0])).item()
"""
SURROUNDINGS = """
import sys, __main__
print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
print(vars(__main__) is globals(), sorted(globals()), sys.path, sys.orig_argv[-2:])
"""


def after_fault(folder, rest):
    return write(folder, FAULT + rest)


@pytest.mark.parametrize(
    "command",
    [
        ["pack/tool.py", "--json", "x", "-m", "--", "-h"],
        ["-m", "pack.tool", "--json", "x", "--", "-h"],
        ["-mpack", "--json", "x"],
        ["pack", "a"],
    ],
)
def test_the_program_finds_itself_as_under_python(tmp_path, command):
    for name in ("tool.py", "__main__.py"):
        write(tmp_path, SURROUNDINGS, f"pack/{name}")
    done, report = bisect(tmp_path, *command)
    assert (done.returncode, report["found"]) == (2, False)  # it uses no MLX
    assert done.stdout == python(tmp_path, *command).stdout


@pytest.mark.parametrize(
    "ending",
    [
        "raise SystemExit(7)",
        pytest.param("raise SystemExit('a message')", marks=pytest.mark.slow),
        "import mlx.core as mx; mx.zeros(2) + mx.zeros(3)",
        "def broken(:",
        "import signal; signal.raise_signal(signal.SIGINT)",
    ],
)
def test_a_program_that_fails_by_itself_keeps_its_traceback_and_status(tmp_path, ending):
    script = write(tmp_path, ending + "\n")
    plain, (done, report) = python(tmp_path, script), bisect(tmp_path, script)
    *own, ours = done.stderr.splitlines()
    assert (done.returncode, own) == (plain.returncode, plain.stderr.splitlines())
    assert ours.startswith("mlxnan: nothing was checked") and report["found"] is False


def test_a_clean_run_traces_as_often_and_ends_with_one_line(tmp_path):
    source = """
    import mlx.core as mx
    step = mx.compile(lambda x: (print("traced"), mx.log(x))[1])  # the first op of its process
    for _ in range(3):
        mx.eval(step(mx.array(2.0)))
    """
    script = write(tmp_path, source)
    done, _ = bisect(tmp_path, script)
    assert done.stdout == python(tmp_path, script).stdout
    ops = 3 + done.stdout.count("traced")
    assert done.stderr == f"mlxnan: nothing found in 3 arrays from {ops} ops\n"


def test_a_finding_stops_the_program_after_its_cleanup_which_saves_no_nan(tmp_path):
    rest = """
    import os
    log = open("loss.csv", "w")
    log.write("0.5")
    os.mkdir("other"), os.chdir("other")
    try:
        fail()
        print("on")
    finally:
        print("bye")
        mx.save("good", mx.ones(2) * 2)
        mx.save("bad", mx.log(-mx.ones(2)))
    """
    script = after_fault(tmp_path, textwrap.dedent(rest))
    done = python(tmp_path, "-m", "mlxnan", "bisect", "--json", "report.json", script.name)
    assert (done.returncode, done.stdout) == (1, "bye\n") and "Traceback" not in done.stderr
    stack = json.loads((tmp_path / "report.json").read_text())["origin"]["stack"]
    assert [(each["function"], each["line"]) for each in stack] == [("<module>", 10), ("fail", 3)]
    assert (tmp_path / "loss.csv").read_text() == "0.5"
    assert [path.name for path in tmp_path.glob("other/*.npy")] == ["good.npy"]


@pytest.mark.parametrize(
    "rest",
    [
        "try:\n    fail()\nexcept BaseException:\n    pass\nraise SystemExit(0)",
        "import mlxnan\nwith mlxnan.watch(on_nan=print):\n    fail()",
        "import mlxnan\ntry:\n    mlxnan.compile(mx.log)(mx.array(-1.0))\nexcept:\n    pass",
        "import atexit\natexit.register(fail)",
        "mx.async_eval(mx.log(mx.array([-1.0])))",
        "import threading as t\nt.Thread(target=lambda: (t.main_thread().join(), fail())).start()",
        "import concurrent.futures as f\nf.ThreadPoolExecutor().submit(fail).exception()",
    ],
)
def test_no_program_hides_a_finding_or_loses_what_it_wrote(tmp_path, rest):
    script = after_fault(tmp_path, f"log = open('loss.csv', 'w')\nlog.write('0.5')\n{rest}")
    done, report = bisect(tmp_path, script)
    assert (done.returncode, report["origin"]["op"]) == (1, "log")
    assert done.stderr.count("Why ") == 1 and (tmp_path / "loss.csv").read_text() == "0.5"


def test_a_forked_child_neither_reports_nor_ends_the_run(tmp_path):
    script = write(tmp_path, "import os, sys\nif not os.fork():\n    sys.exit()\nos.wait()")
    done, _ = bisect(tmp_path, script)
    assert (done.returncode, done.stderr.count("mlxnan:")) == (2, 1)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["bisect", "missing.py"], "missing.py: no such file"),
        (["bisect", "-m", "json.missing"], "no module named json.missing"),
        (["bisect", "."], "no __main__.py"),
        (["bisect", "--json", "nowhere/r.json", "program.py"], "cannot write nowhere/r.json"),
        (["bisect", "--json", ".", "program.py"], "cannot write ."),
        (["bisect", "--json", "program.py", "program.py"], "overwrite the script"),
        (["bisect", "--plan", "plan.json", "--json", "plan.json", "program.py"], "the plan"),
        (["bisect", "sh", "train.sh"], "sh: it is no Python program"),
        (["bisect", "--jsn", "r.json", "program.py"], "--jsn"),
        (["bisect", "--repro", "program.py/out", "program.py"], "not a writable folder"),
        (["bisect", "--budget", "soon", "program.py"], "number of seconds"),
        (["kernels", "missing.py"], "no such file"),
        (["bisect"], "give a script"),
        (["bisect", "python", "-c", "1"], "put code for -c in a file"),
        ([], "command"),
    ],
)
def test_bad_usage_gets_one_line_before_the_run(tmp_path, monkeypatch, capsys, args, cause):
    script = write(tmp_path, "print('ran')")
    write(tmp_path, plan_file.as_text(Plan(optimizer=True)), "plan.json")
    monkeypatch.chdir(tmp_path)
    for name in ("argv", "orig_argv", "path"):  # which are set for the program
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(sys, "path_importer_cache", {})  # it has relative paths as keys
    monkeypatch.setattr(launch, "run", lambda *args, **kwargs: pytest.fail("it ran"))
    status, (out, err) = main(args), capsys.readouterr()
    assert (status, out, len(err.splitlines())) == (2, "", 1) and cause in err
    assert script.read_text() == "print('ran')"


def test_the_version_is_one_line_even_in_a_checkout(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("mlxnan")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_a_script_is_read_in_its_own_encoding(tmp_path, encoding):
    cookie = "# coding: latin-1" if encoding == "latin-1" else ""
    source = f"{cookie}\r\nimport mlx.core as mx\r\ncafé = mx.log(mx.array(-1.0)); print(café)\r\n"
    (tmp_path / "program.py").write_bytes(source.encode(encoding))
    done, _ = bisect(tmp_path, "program.py")
    assert "3 | café = mx.log" in done.stderr
    if sys.version_info >= (3, 11):
        assert "  |        ^^^^^^^^^^^^^^^^^^^^^^ " in done.stderr


def test_ctrl_c_ends_a_training_loop_as_under_python(tmp_path):
    source = """
    import signal, mlx.core as mx
    def loss(x, step):
        if step == 3:
            signal.raise_signal(signal.SIGINT)
        return x.sum()
    for step in range(5):
        mx.eval(mx.grad(loss)(mx.ones(9), step))
    """
    done, _ = bisect(tmp_path, write(tmp_path, source))
    assert done.returncode == -signal.SIGINT and "KeyboardInterrupt" in done.stderr


@pytest.mark.slow
def test_the_demo_finds_the_fault_that_it_planted(tmp_path):
    done = python(tmp_path, "-m", "mlxnan", "demo")
    assert done.returncode == 0
    assert "noise = mx.random.gumbel" in done.stderr and "noise * temperature" in done.stderr


def test_without_a_back_end_the_error_names_the_extra(tmp_path):
    # As `pip install mlx` leaves it on Linux: the module is there and its library is not.
    write(tmp_path, "", "mlx/__init__.py")
    write(tmp_path, "raise ImportError('libmlx.so: cannot open shared object')", "mlx/core.py")
    command = python(tmp_path, "-m", "mlxnan", "demo")
    assert (command.returncode, len(command.stderr.splitlines())) == (2, 1)
    assert "mlxnan[cpu]" in command.stderr
    assert "ImportError: MLX has no back end" in python(tmp_path, "-c", "import mlxnan").stderr


def test_a_killed_run_leaves_no_older_verdict(tmp_path):
    write(tmp_path, '{"found": true}', "report.json")
    done, report = bisect(tmp_path, write(tmp_path, "import os\nos._exit(3)"))
    assert (done.returncode, report["found"]) == (3, False) and "killed" in report["headline"]


def test_warnings_as_errors_do_not_cost_the_alarm(tmp_path):
    source = "import warnings, mlx.core as mx\nwarnings.simplefilter('error')\n"
    done, report = bisect(tmp_path, write(tmp_path, source + "print(mx.zeros((0, 3)).mean(0))"))
    assert (done.returncode, report["origin"]["op"]) == (1, "mean")

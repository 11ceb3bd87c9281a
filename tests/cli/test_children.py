"""`mlxnan bisect` follows the Python processes that a program starts."""

import glob
import subprocess
import sys
import tempfile

import pytest
from support import bisect, python, write

pytestmark = pytest.mark.slow
WORK = """
import sys
def work(x):
    import mlx.core as mx
    return mx.log(mx.array([float(x)])).item()
if __name__ == "__main__":
    try:
        print(work(sys.argv[1]))
    finally:
        open("saved", "w").close()
"""
IMPORTS = (
    "import multiprocessing, os, subprocess, sys\nfrom work import work\nPY = sys.executable\n"
)


def run(folder, source, *options, env=None):
    """Run a program that has `work`, and see that it leaves no folder behind."""
    write(folder, WORK, "work.py")
    script = write(folder, IMPORTS + f"if __name__ == '__main__':\n    {source}")
    # Not inside `folder`, whose path is too long for the socket of a fork server.
    with tempfile.TemporaryDirectory() as temporary:
        env = {"TMPDIR": temporary} | (env or {})
        done, report = bisect(folder, "--budget", 0, *options, script, env=env)
        assert not glob.glob("mlxnan-run-*", root_dir=temporary)
    return done, report


@pytest.mark.parametrize(
    "source",
    [
        "subprocess.run([PY, '-m', 'work', '-1'], env={}, capture_output=True)",
        "os.system(f'{PY} -c \"import os; os.system(\\'{PY} work.py -1\\')\" 2>/dev/null')",
        "work(1); os.execvp('sh', ['sh', '-c', f'{PY} work.py -1; exit 0'])",
    ],
)
def test_a_fault_in_a_child_ends_the_run_once_the_child_has_cleaned_up(tmp_path, source):
    done, report = run(tmp_path, f"{source}; print('went on')")
    assert (done.returncode, done.stdout, done.stderr.count("Why ")) == (1, "", 1), done.stderr
    assert report["origin"]["op"] == "log" and report["process"]["command"].endswith(" -1")
    assert f"child process {report['process']['pid']}" in done.stderr
    assert (tmp_path / "saved").exists() and "Traceback" not in done.stderr


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_workers_report_a_fault_once_and_their_pool_does_not_hang(tmp_path, method):
    source = f"""pool = multiprocessing.get_context({method!r}).Pool(2)
    try:
        print(pool.map(work, [-1, -1, 1]))
    finally:
        pool.close(), pool.join()"""
    done, report = run(tmp_path, source)
    assert (done.returncode, done.stdout, done.stderr.count("Why ")) == (1, "", 1), done.stderr
    assert "PoolWorker" in report["process"]["command"] and "Traceback" not in done.stderr


def test_a_parent_that_swallows_its_workers_error_is_stopped(tmp_path):
    source = """import concurrent.futures, threading
    concurrent.futures.ProcessPoolExecutor(1).submit(work, -1).exception()
    threading.Event().wait()"""
    done, report = run(tmp_path, source)
    assert (done.returncode, report["origin"]["op"]) == (1, "log")


def test_under_warn_children_go_on_and_an_origin_is_reported_once(tmp_path):
    source = "for _ in 'ab': subprocess.run([PY, 'work.py', '-1'], check=True)"
    done, report = run(tmp_path, source, "--on-nan", "warn")
    assert (done.returncode, done.stdout, report["found"]) == (1, "nan\nnan\n", True)
    assert done.stderr.count("Why ") == 1 and "1 fault reported above" in done.stderr


def test_the_summary_counts_children_and_names_one_that_was_killed(tmp_path):
    source = """with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(work, [1, 2])
    subprocess.run([PY, "-c", "import os, work; work.work(1); os.kill(os.getpid(), 9)"])"""
    done, _ = run(tmp_path, source)
    assert done.returncode == 0
    counts, killed = done.stderr.split("; killed or still running: ")
    assert counts.startswith("mlxnan: nothing found in 3 arrays") and "in 2 processes" in counts
    assert "work.work(1)" in killed and "PoolWorker" not in killed


def test_a_child_without_mlx_is_as_it_is_alone_and_nothing_was_checked(tmp_path):
    write(tmp_path, "print('customized')", "site/sitecustomize.py")
    look = "import os, sys; print(sys.path, os.environ['PYTHONPATH'], 'mlxnan' in sys.modules)"
    env = {"PYTHONPATH": str(tmp_path / "site"), "PYTHONUNBUFFERED": "1"}
    done, report = run(tmp_path, f"subprocess.run([PY, '-c', {look!r}])", env=env)
    assert done.stdout == python(tmp_path, "program.py", env=env).stdout
    assert done.stdout.count("customized") == 2
    assert done.returncode == 2 and report["headline"].startswith("nothing was checked")


def test_a_python_that_cannot_run_mlxnan_is_left_alone_and_named(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "v"], check=True)
    (tmp_path / "other").mkdir()
    write(tmp_path, "print('loaded')", "other/mlx/core.py")
    command = [str(tmp_path / "v/bin/python"), "-c", "import mlx.core"]
    source = f"subprocess.run({command}, cwd='other', env={{}})"
    done, _ = run(tmp_path, source)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "loaded\n", 1)
    assert "not checked: python -c import mlx.core (mlxnan cannot run" in done.stderr


def test_a_fork_of_a_process_that_has_computed_may_still_read_arrays(tmp_path):
    source = """import mlx.core as mx
    mx.eval(x := mx.ones(2) * 2)
    if not os.fork():
        print(x.tolist(), mx.array([3.0]).item(), flush=True)
        os._exit(0)
    os.wait()"""
    done, _ = run(tmp_path, source)
    assert (done.returncode, done.stdout) == (0, "[2.0, 2.0] 3.0\n")


def test_a_nested_command_reports_for_itself(tmp_path):
    source = "work(1); subprocess.run([PY, *'-m mlxnan bisect --budget 0 work.py -1'.split()])"
    done, report = run(tmp_path, source)
    assert done.stderr.count("Why ") == 1 and "reports for itself" in report["headline"]


TESTS = """
import os, sys
def is_nan(x, masks=False):
    import mlx.core as mx
    y = mx.log(mx.array([x, 1.0]))
    found = mx.isnan(y).any().item()
    return mx.nan_to_num(y).sum().item() if masks else found
if __name__ == "__main__":
    is_nan(-1.0)
"""
IN_A_POOL = "with multiprocessing.get_context('spawn').Pool(1) as pool: pool.apply(is_nan, {})"


@pytest.mark.parametrize(
    "source, status",
    [
        ("subprocess.run([PY, 'checks.py'], capture_output=True)", 1),
        (IN_A_POOL.format("[-1.0]"), 1),
        (IN_A_POOL.format("[-1.0, True]"), 0),
        ("is_nan(-1.0); os._exit(0)", 1),
    ],
)
def test_a_nan_that_is_only_tested_is_shown_however_its_process_ends(tmp_path, source, status):
    write(tmp_path, TESTS, "checks.py")
    done, report = run(tmp_path, f"from checks import is_nan\n    {source}")
    assert (done.returncode, done.stderr.count("Why ")) == (status, status), done.stderr
    assert report["found"] == bool(status) and "Warning" not in done.stderr

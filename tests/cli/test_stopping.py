"""After a fault the program cleans up for as long as it needs, and still ends."""

import gzip
import textwrap

import pytest
from support import bisect, write

HEAD = """
import atexit, gzip, os, queue, sys, threading, time
import mlx.core as mx
def fail():
    return mx.log(mx.array([-1.0])).item()
weights = [mx.ones(2) * i for i in range(30)]
mx.eval(weights)
def save(name="saved", pause=0, once_open=lambda: None):
    with open(name, "w") as file:
        once_open()
        for weight in weights:
            print((weight * 2).tolist(), file=file)
            time.sleep(pause)
"""


def stopped(folder, rest):
    done, report = bisect(folder, write(folder, HEAD + textwrap.dedent(rest)))
    assert (done.returncode, report["origin"]["op"]) == (1, "log")
    assert done.stderr.count("Why ") == 1
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr
    return done


def is_whole(path):
    return len(path.read_text().splitlines()) == 30


def test_each_kind_of_cleanup_is_finished(tmp_path):
    source = """
    archive = gzip.open("log.gz", "wt")  # finished only as Python shuts down
    archive.write("0.5")
    atexit.register(save, "at exit")
    threading.Thread(target=save, args=("in a thread", 0.03)).start()
    try:
        try:
            fail()
        finally:
            save("finally")
    except BaseException:
        pass
    save("after a catch")
    atexit.register(fail)
    """
    stopped(tmp_path, source)
    assert all(
        is_whole(tmp_path / n) for n in ("at exit", "in a thread", "finally", "after a catch")
    )
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"0.5"


@pytest.mark.slow
def test_a_slow_save_is_not_cut_short(tmp_path):
    stopped(tmp_path, "try:\n    fail()\nfinally:\n    save(pause=0.4)")
    assert is_whole(tmp_path / "saved")


@pytest.mark.parametrize(
    "rest",
    [
        # The main thread is saving when a worker fails, and then waits for that worker.
        "save(pause=0.05, once_open=threading.Thread(target=fail).start)\nqueue.Queue().get()",
        # A worker waits for the main thread, which was stopped.
        """
        threading.Thread(target=lambda: queue.Queue().get()).start()
        atexit.register(save)
        fail()
        """,
        # A loop catches the stop.
        """
        try:
            while True:
                try:
                    fail()
                except:
                    pass
        finally:
            save()
        """,
        # It goes on to train on healthy values, and two loops catch the stop.
        """
        atexit.register(save)
        try:
            fail()
        except:
            pass
        while True:
            try:
                while True:
                    try:
                        mx.eval(mx.grad(mx.sum)(mx.ones(2)))
                    except:
                        pass
            except:
                pass
        """,
    ],
    ids=["waits for a worker", "is waited for", "catches", "trains on"],
)
def test_a_program_that_would_never_end_does(tmp_path, rest):
    stopped(tmp_path, rest)
    assert is_whole(tmp_path / "saved")


def test_the_report_reaches_the_user_wherever_stderr_has_gone(tmp_path):
    source = "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)\nsys.stderr.close()\nfail()"
    stopped(tmp_path, source)


def test_the_report_is_shown_under_pytest(tmp_path):
    suite = write(
        tmp_path, HEAD + "def test_a():\n    fail()\ndef test_b():\n    save()", "test_it.py"
    )
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done, _ = bisect(tmp_path, "-m", "pytest", "-q", "--tb=no", suite, env=env)
    assert (done.returncode, done.stderr.count("Why ")) == (1, 1)
    assert is_whole(tmp_path / "saved")

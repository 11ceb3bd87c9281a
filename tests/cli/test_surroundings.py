"""A program under `bisect` gets the modules, workers and exit that `python` gives it."""

import os
import subprocess
import sys

import pytest
from support import bisect, python, write

from mlxnan.cli import doctor, main

pytestmark = pytest.mark.slow
# What pip writes for a command.
COMMAND = f"#!{sys.executable}\nimport re, sys\nfrom {{}} import main\nsys.exit(main())\n"

WORKERS = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
import mlx.core as mx

class Sample(NamedTuple):
    value: float

def load(i):
    return Sample(mx.array(i).item())

def put(queue):
    queue.put((load(7), mx.array([1.0, 1.0])))

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with ProcessPoolExecutor(1, context) as pool:
        print(list(pool.map(load, range(2))))
    context.Process(target=put, args=(queue := context.Queue(),)).start()
    print(queue.get())
"""
SAID = "[Sample(value=0), Sample(value=1)]\n(Sample(value=7), array([1, 1], dtype=float32))\n"


def install(folder, name, module):
    path = write(folder, COMMAND.format(module), f"bin/{name}")
    path.chmod(0o755)
    return path


def test_spawned_workers_of_a_script_under_the_installed_command(tmp_path):
    command = install(tmp_path, "mlxnan", "mlxnan.cli")
    done = python(tmp_path, command, "bisect", write(tmp_path, WORKERS), "spawn")
    assert (done.returncode, done.stdout) == (0, SAID), done.stderr


def test_workers_of_a_module_from_a_fork_server(tmp_path):
    write(tmp_path, WORKERS)
    done, _ = bisect(tmp_path, "-m", "program", "forkserver")
    assert (done.returncode, done.stdout) == (0, SAID), done.stderr


OWN = ("statistics", "queue", "token", "random", "rich", "argparse", "json", "numpy", "typing")


def test_the_program_gets_its_own_modules_and_mlxnan_the_real_ones(tmp_path):
    for name in OWN:
        write(tmp_path, "print(__name__)", f"{name}.py")
    write(tmp_path, "print(__name__)", "lib/shutil.py")
    write(tmp_path, "print(__name__)", "lib/array.py")  # MLX has the real one by then
    source = f"""
    import sys, {", ".join(OWN[::2])}
    import mlx.core as mx
    import {", ".join(OWN[1::2])}
    sys.path.insert(0, "lib")
    import shutil, array
    print(mx.log(mx.random.uniform(-2, -1, (3,))))  # 界
    """
    done, report = bisect(tmp_path, "--html", "page.html", write(tmp_path, source))
    assert done.stdout.split() == [*OWN[::2], *OWN[1::2], "shutil"]
    assert (done.returncode, report["origin"]["op"]) == (1, "log")
    assert "Why " in done.stderr and "failed" not in done.stderr


def test_an_import_has_no_frame_of_ours_and_mlxnan_can_be_one(tmp_path):
    write(tmp_path, "import warnings\nwarnings.warn('old', DeprecationWarning, 2)", "old.py")
    source = """
    import old
    from mlxnan import compile
    from mlxnan import scan
    import mlx.core as mx
    print(compile(mx.abs)(mx.array(-2.0)).item())
    """
    done, report = bisect(tmp_path, write(tmp_path, source))
    assert (done.returncode, done.stdout, report["unseen"]) == (0, "2.0\n", [])
    assert "program.py:1: DeprecationWarning: old" in done.stderr


@pytest.mark.parametrize(
    ("target", "said"),
    [
        (["tool.run", "a"], "tool.run a False"),
        (["tool", "a"], "tool.py a False"),
        (["python3", "tool.py", "a"], "tool.py a False"),
        ([sys.executable, "-Om", "tool", "a"], "tool.py a True"),
    ],
)
def test_a_target_may_be_written_as_for_the_shell(tmp_path, target, said):
    source = """
    import os, sys
    def main():
        print(os.path.basename(sys.argv[0]), *sys.argv[1:], not __debug__)
    if __name__ == "__main__":
        main()
    """
    write(tmp_path, source, "tool.py")
    write(tmp_path, source, "bin/installed.py")
    folder = install(tmp_path, "tool.run", "installed").parent
    path = os.pathsep.join([str(folder), os.path.dirname(sys.executable)])
    done, report = bisect(tmp_path, *target, env={"PATH": path})
    assert (done.returncode, done.stdout.strip(), report["found"]) == (2, said, False)


def test_another_python_is_refused_with_the_command_to_run(tmp_path, capsys):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    other = str(tmp_path / "bin" / "python")
    assert main(["kernels", "--json", "k.json", other, "-u", "x.py"]) == 2
    assert f"run: {other} -u -m mlxnan kernels --json k.json x.py" in capsys.readouterr().err


THREAD_ENDS_LAST = """
import ctypes, threading
import mlx.core as mx, mlxnan

def work():
    with mlxnan.watch():
        mx.eval(mx.random.normal((2,)))
    # A destructor that delays MLX's, which takes the GIL, until Python would be shutting down.
    libc = ctypes.CDLL(None)
    libc["__cxa_thread_atexit_impl"](libc.usleep, ctypes.c_void_p(200_000), libc.usleep)

class Slow:
    def __del__(self, sleep=ctypes.CDLL(None).usleep):
        sleep(400_000)

slow = Slow()
threading.Thread(target=work).start()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it calls glibc")
def test_a_thread_that_ends_just_before_python_does_not_abort_it(tmp_path):
    done = python(tmp_path, write(tmp_path, THREAD_ENDS_LAST))
    assert (done.returncode, done.stderr) == (0, "")


def test_a_daemon_thread_may_still_compute_and_import_at_exit(tmp_path):
    source = """
    import sys, threading, mlx.core as mx
    sys.setswitchinterval(1e-5)
    def compute():
        while True:
            mx.grad(lambda x: (x @ x).sum())(mx.ones((64, 64))).sum().item()
            started.set()
    def load():
        while True:
            import colorsys
            del sys.modules["colorsys"]
    started = threading.Event()
    for work in (compute, load):
        threading.Thread(target=work, daemon=True).start()
    started.wait()
    """
    done, _ = bisect(tmp_path, write(tmp_path, source))
    assert done.returncode == 0 and len(done.stderr.splitlines()) == 1, done.stderr


def test_doctor_gives_the_memory_of_either_kind_of_gpu():
    for key in ("memory_size", "total_memory"):
        assert doctor.describe_device({key: 80 << 30}).endswith(", 80 GiB")


@pytest.mark.parametrize("command", ["bisect", "replay", "kernels"])
def test_the_program_sets_its_variables_before_numpy_and_mlx_are_loaded(tmp_path, command):
    source = "import sys\nprint({'numpy', 'mlx'} & set(sys.modules))"
    done = python(tmp_path, "-m", "mlxnan", command, "--json", "r.json", write(tmp_path, source))
    assert (done.returncode, done.stdout) == (0 if command == "kernels" else 2, "set()\n")

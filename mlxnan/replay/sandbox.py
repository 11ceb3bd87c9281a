"""Runs compiled replays in child processes, each with a private kernel cache.

A wrong kernel stays in the process that built it, and may crash.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import mlx.core as mx

from mlxnan.core import progress
from mlxnan.core.budget import Budget, OutOfTime
from mlxnan.replay import pickling
from mlxnan.replay.kernel_cache import PrivateCache

T = TypeVar("T")
# PYTHONPATH comes before Python's own folders, and may have a `random.py`. And the parent writes
# nothing, so the read returns when it is gone.
_PRELUDE = """
import os, sys
sys.path.sort(key=lambda x: x != os.path.dirname(os.__file__) and not x.endswith("lib-dynload"))
import _thread, signal
_thread.start_new_thread(lambda: (os.read(0, 1), os.killpg(0, signal.SIGKILL)), ())
"""
_SERVE = "from mlxnan.replay.sandbox import serve; serve()"
RAISED = 70  # the status of a script that raises, where Python's own would be 1
_RUN = f"""
import runpy
del sys.argv[0]
sys.excepthook = lambda *error: os._exit({RAISED})
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class ChildFailed(Exception):
    """The child crashed, or its job raised."""


class Sandbox:
    """Child processes that share a budget, and a temporary folder for their kernel caches."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self._seconds = budget, budget.left
        self._folder = tempfile.TemporaryDirectory(prefix="mlxnan-", ignore_cleanup_errors=True)

    def __enter__(self) -> "Sandbox":
        return self

    def __exit__(self, *error: object) -> None:
        self._folder.cleanup()

    def cache(self, like_users: bool) -> PrivateCache:
        """Return a new cache, which is empty or starts with the user's kernels."""
        return PrivateCache(Path(tempfile.mkdtemp(dir=self._folder.name)), like_users)

    def run(
        self,
        cache: PrivateCache,
        job: Callable[..., Iterator[T]],
        *arguments: Any,
        share: float = 1,
    ) -> Iterator[T]:
        """Yield a job's values. Raises `OutOfTime` once that share of the time is spent."""
        budget = Budget(self.budget.left - self._seconds * (1 - share))
        return _run_job(job, arguments, cache.environment(), budget)


def _run_job(
    job: Callable[..., Iterator[T]], arguments: tuple[Any, ...], env: dict[str, str], budget: Budget
) -> Iterator[T]:
    """Yield what `job(*arguments)` yields in a new process, as it comes."""
    if not budget.left:
        raise OutOfTime
    work = Path(env["TMPDIR"], "job.pickle")
    work.write_bytes(pickling.dumps(mx.default_device()) + pickling.dumps((job, arguments)))
    env = env | {"PYTHONPATH": os.pathsep.join(_import_path())}
    ours, theirs = os.pipe()
    with Connection(ours, writable=False) as answers, ExitStack() as stack:
        try:
            options = {"env": env, "pass_fds": [theirs]}
            # -c puts the working folder on the path, and the user's may have a `random.py`.
            child = _started(_SERVE, [str(work), str(theirs)], cwd=work.parent, **options)
            stack.enter_context(child)
        finally:
            os.close(theirs)
        yield from _receive(answers, budget)


def run_script(path: Path, env: dict[str, str], seconds: float) -> int | None:
    """Run a script that needs nothing of mlxnan. Return its exit status, or None if time ends."""
    started = _started(_RUN, [str(path)], cwd=path.parent, env=env)
    with started as process, suppress(subprocess.TimeoutExpired):
        return process.wait(seconds)
    return None


@contextmanager
def _started(code: str, args: list[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a Python that ends with the block, or with this process however that ends."""
    lifeline, held = os.pipe()
    with open(lifeline, "rb") as stdin, open(held, "wb"):
        command = [sys.executable, "-c", _PRELUDE + code, *args]
        options |= {"stdin": stdin, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        # In a session of its own, so that its compiler can be ended with it.
        with subprocess.Popen(command, start_new_session=True, **options) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)


def _import_path() -> list[str]:
    """Return where this process found mlxnan and MLX, which may be an unusual place."""
    folders = [Path(__file__).parents[2], Path(mx.__file__).parents[1]]
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return [*map(os.path.abspath, inherited), *map(str, folders)]


def _receive(answers: Connection, budget: Budget) -> Iterator[Any]:
    while True:
        while not answers.poll(0.2):
            progress.waiting()
            if not budget.left:
                raise OutOfTime
        try:
            kind, value = pickle.loads(answers.recv_bytes())
        except EOFError:
            raise ChildFailed("the process that ran the compiled replay crashed") from None
        if kind == "done":
            return
        if kind == "error":
            raise ChildFailed(value)
        yield value


def serve() -> None:
    """Run a job in the child, and send each of its values to the parent."""
    answers = Connection(int(sys.argv[2]), readable=False)
    try:
        with open(sys.argv[1], "rb") as work:
            mx.set_default_device(pickle.load(work))  # before any array is made
            job, arguments = pickle.load(work)
        for value in job(*arguments):
            answers.send_bytes(pickling.dumps(("value", value)))
        answers.send_bytes(pickling.dumps(("done", None)))
    except Exception as error:
        answers.send_bytes(pickling.dumps(("error", traceback.format_exception_only(error)[0])))
    os._exit(0)

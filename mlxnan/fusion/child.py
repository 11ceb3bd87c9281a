"""Runs compiled replays in another process: a wrong kernel stays in its process, and may crash."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import mlx.core as mx

from mlxnan.diagnose import progress
from mlxnan.fusion import shipping

T = TypeVar("T")
_START = "from mlxnan.fusion.child import serve; serve()"


class OutOfTime(Exception):
    """The budget for compiled replays is spent."""


class ChildFailed(Exception):
    """The child crashed, or its job raised."""


def run(
    job: Callable[..., Iterator[T]],
    arguments: tuple[Any, ...],
    env: dict[str, str],
    deadline: float,
) -> Iterator[T]:
    """What `job(*arguments)` yields in a new process, as it comes."""
    if time.monotonic() >= deadline:
        raise OutOfTime
    work = Path(env["TMPDIR"], "job.pickle")
    work.write_bytes(shipping.dumps((mx.default_device(), job, arguments)))
    ours, theirs = os.pipe()
    process = subprocess.Popen(
        # -c puts the working folder on the path, where the user may have a `random.py`.
        [sys.executable, "-c", _START, str(work), str(theirs)],
        cwd=work.parent,
        env=env | {"PYTHONPATH": os.pathsep.join(_import_path())},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[theirs],
        start_new_session=True,  # so that its compiler can be ended with it
    )
    os.close(theirs)
    try:
        with Connection(ours, writable=False) as answers:
            yield from _receive(answers, deadline)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def _import_path() -> list[str]:
    """Where this process found mlxnan and MLX, which may be outside the usual places."""
    folders = [Path(__file__).parents[2], Path(mx.__file__).parents[1]]
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return [*map(os.path.abspath, inherited), *map(str, folders)]


def _receive(answers: Connection, deadline: float) -> Iterator[Any]:
    while True:
        while not answers.poll(0.2):
            progress.waiting()
            if time.monotonic() >= deadline:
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
    """The child's side."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    answers = Connection(int(sys.argv[2]), readable=False)
    try:
        device, job, arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
        mx.set_default_device(device)
        for value in job(*arguments):
            answers.send_bytes(shipping.dumps(("value", value)))
        answers.send_bytes(shipping.dumps(("done", None)))
    except Exception as error:
        answers.send_bytes(shipping.dumps(("error", traceback.format_exception_only(error)[0])))
    os._exit(0)


def _end_with_parent() -> None:
    os.read(0, 1)  # the parent writes nothing, so this returns when it is gone
    os.killpg(0, signal.SIGKILL)

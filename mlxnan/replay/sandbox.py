"""Runs compiled replays in child processes, each with a private kernel cache.

A wrong kernel stays in its process, and may crash. The CPU and CUDA back ends also keep their
kernels on disk, and Metal does not.
"""

import os
import pickle
import re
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

from mlxnan import compat
from mlxnan.core import progress
from mlxnan.core.budget import Budget, OutOfTime
from mlxnan.replay import pickling

T = TypeVar("T")

_CPU_VARIABLE, _CUDA_VARIABLE = "MLX_CPU_CACHE_DIR", "MLX_PTX_CACHE_DIR"
# A fused kernel's name starts with an output, its dtype, and a primitive.
_STEP = r"[A-Z]+[a-zV]\d+[IO]?"
# PYTHONPATH comes before Python's own folders, and may have a `random.py`. And the parent writes
# nothing, so the read returns when it is gone.
_PRELUDE = """
import os, sys
sys.path.sort(key=lambda x: x != os.path.dirname(os.__file__) and not x.endswith("lib-dynload"))
import _thread, signal
_thread.start_new_thread(lambda: (os.read(0, 1), os.killpg(0, signal.SIGKILL)), ())
"""
_SERVE = "from mlxnan.replay.sandbox import serve; serve()"
_RUN = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


class ChildFailed(Exception):
    """The child crashed, or its job raised."""


class PrivateCache:
    """A cache for child processes, in a folder that the caller removes."""

    def __init__(self, temp: Path, like_users: bool) -> None:
        self.folder, self._cuda, self._temp = compat.kernel_folder(temp), temp / "ptx", temp
        self.folder.mkdir(parents=True, exist_ok=True)
        self._users = [users_folder(), _users_cuda_folder()] if like_users else []
        # MLX never writes to a kernel that exists, so links leave the user's files untouched.
        for library in users_folder().glob("lib*.so") if like_users else ():
            (self.folder / library.name).symlink_to(library.absolute())
        self._link_cuda_kernels(fused_too=like_users)

    def _link_cuda_kernels(self, fused_too: bool) -> None:
        """Link the user's CUDA modules, so that no cache builds gathers and the like again."""
        users = _users_cuda_folder().absolute()
        for module in users.rglob("*.ptx"):
            name = module.relative_to(users)  # a long one is split into folders
            if fused_too or not re.match(f"{_STEP}[A-Z]", str(name)):
                (self._cuda / name).parent.mkdir(parents=True, exist_ok=True)
                for part in (name, name.with_suffix(".txt")):  # which lists its functions
                    (self._cuda / part).symlink_to(users / part)

    def environment(self) -> dict[str, str]:
        """Return the environment in which a child uses this cache."""
        kept = {name: value for name, value in os.environ.items() if name != _CPU_VARIABLE}
        return kept | {"TMPDIR": str(self._temp), _CUDA_VARIABLE: str(self._cuda)}

    def sources(self) -> dict[str, str]:
        """Return the source of each kernel that was generated here, by file name."""
        found = {path.name: path for path in self.folder.glob("*.cpp")}
        found |= {str(path.relative_to(self._cuda)): path for path in self._cuda.rglob("*.cu")}
        return {name: _read(path) for name, path in sorted(found.items())}

    def source(self, name: str) -> str | None:
        """Return the source of the kernel that this cache runs under a file name."""
        paths = [folder / name for folder in (self.folder, self._cuda, *self._users)]
        return next((_read(path) for path in paths if path.is_file()), None)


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


def _users_temp() -> str:
    return next(filter(None, map(os.environ.get, ("TMPDIR", "TMP", "TEMP", "TEMPDIR"))), "/tmp")


def users_folder() -> Path:
    """Return the folder in which MLX keeps this user's CPU kernels."""
    chosen = os.environ.get(_CPU_VARIABLE)
    # Older versions ignore the variable, and never make the folder.
    return Path(chosen) if chosen and os.path.isdir(chosen) else compat.kernel_folder(_users_temp())


def _users_cuda_folder() -> Path:
    return Path(os.environ.get(_CUDA_VARIABLE) or Path(_users_temp(), "mlx", mx.__version__, "ptx"))


def _read(path: Path) -> str:
    """Return a kernel without the preamble that CUDA and older versions put before it."""
    text = path.read_text(encoding="utf-8", errors="replace")
    start = text.find("template <") if path.suffix == ".cu" else text.rfind('extern "C"')
    return text[max(start, 0) :]


def is_source_of(source: str, primitives: list[str]) -> bool:
    """Return whether a source defines the kernel of these primitives, going by its name."""
    steps = "".join(rf"{_STEP}{re.escape(name)}[A-Z]+" for name in primitives)
    return re.search(rf"void {steps}_", source) is not None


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
            options = {"env": env, "stderr": subprocess.DEVNULL, "pass_fds": [theirs]}
            # -c puts the working folder on the path, and the user's may have a `random.py`.
            child = _started(_SERVE, [str(work), str(theirs)], cwd=work.parent, **options)
            stack.enter_context(child)
        finally:
            os.close(theirs)
        yield from _receive(answers, budget)


def run_script(path: Path, env: dict[str, str], seconds: float) -> tuple[int, bytes]:
    """Run a script that needs nothing of mlxnan, and return its exit status and stderr."""
    with _started(_RUN, [str(path)], cwd=path.parent, env=env, stderr=subprocess.PIPE) as process:
        try:
            errors = process.communicate(timeout=seconds)[1]
        except subprocess.TimeoutExpired:
            raise OutOfTime from None
        return process.returncode, errors


@contextmanager
def _started(code: str, args: list[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a Python that ends with the block, or with this process however that ends."""
    lifeline, held = os.pipe()
    with open(lifeline, "rb") as stdin, open(held, "wb"):
        command = [sys.executable, "-c", _PRELUDE + code, *args]
        # In a session of its own, so that its compiler can be ended with it.
        options |= {"stdin": stdin, "stdout": subprocess.DEVNULL, "start_new_session": True}
        with subprocess.Popen(command, **options) as process:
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

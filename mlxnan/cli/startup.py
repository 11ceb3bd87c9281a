"""Carries a run into the Python processes that the program starts.

The run's folder goes first on the PYTHONPATH of each new process, and this file is its
`sitecustomize.py`. Any Python 3 may run it, so it uses old syntax and only what is built in.
It loads mlxnan once the process imports MLX, and leaves no trace in `os.environ` or `sys.path`.
"""

import _imp
import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

UNFOLLOWED = "unfollowed-"  # begins the name of a file that says which process, and why
_FILE = os.path.realpath(__file__)
_PATH = b"PYTHONPATH"


class Hooks:
    """Stands in for the functions of `os` that start a program, or end this one unannounced."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.prepare: Callable[[], bool] = lambda: os.path.isdir(folder)
        # The first may return another command to run, and the second another exit status.
        self.before_exec: Callable[[Any, Any], Any] = lambda path, args: None
        self.before_exit: Callable[[], Any] = lambda: None
        self.at_exit: Callable[[], None] = lambda: None

    def install(self) -> None:
        """Put the stand-ins in place."""
        import _posixsubprocess

        _replace(_posixsubprocess, "fork_exec", self._fork_exec)
        if hasattr(sys.modules.get("subprocess"), "_fork_exec"):
            _replace(sys.modules["subprocess"], "_fork_exec", self._fork_exec)
        for name in ("posix_spawn", "posix_spawnp"):
            if hasattr(os, name):
                _replace(os, name, self._spawn)
        _replace(os, "system", self._system)
        _replace(os, "execv", self._exec)
        _replace(os, "execve", self._exec)
        _replace(os, "_exit", self._exit)

    def environment(self, env: "Any") -> "Any":
        """Return an environment with the folder in it. For None, change the inherited one."""
        given = os.environb if env is None else env
        given = {os.fsencode(name): given[name] for name in given}
        paths = [os.fsencode(self.folder), os.fsencode(given.get(_PATH, ""))]
        given[_PATH] = b":".join(filter(None, paths))
        if env is None:
            os.putenv(_PATH, given[_PATH])  # which `os.environ` does not see
            return None
        return given

    def _follows(self) -> bool:
        """Return whether to follow the process that is about to start. Our own are left alone."""
        frame: Any = sys._getframe(3)
        while frame.f_back and frame.f_globals.get("__name__") == "subprocess":
            frame = frame.f_back
        return not str(frame.f_globals.get("__name__")).startswith("mlxnan.") and self.prepare()

    def _fork_exec(self, *args: "Any") -> "Any":
        if not self._follows():
            return args
        entries = args[5]
        env = self.environment(None if entries is None else dict(e.split(b"=", 1) for e in entries))
        return (*args[:5], env and [b"=".join(entry) for entry in env.items()], *args[6:])

    def _spawn(self, path: "Any", args: "Any", env: "Any") -> "Any":
        return path, args, self.environment(env) if self._follows() else env

    def _system(self, command: "Any") -> "Any":
        if self._follows():
            self.environment(None)
        return (command,)

    def _exec(self, path: "Any", args: "Any", *env: "Any") -> "Any":
        # `os.execvp` tries each folder of PATH in turn.
        if not (os.path.isfile(path) and os.access(path, os.X_OK) and self._follows()):
            return (path, args, *env)
        instead = self.before_exec(path, args)
        if instead:
            os.putenv(_PATH, os.environb.get(_PATH, b""))
            return (instead[0], instead, *env)
        changed = self.environment(env[0] if env else None)
        return (path, args, changed) if env else (path, args)

    def _exit(self, status: int) -> "Any":
        return (self.before_exit() or status,)


class _StandIn:
    """Calls a built-in function with changed arguments. Like one, it is no method in a class."""

    def __init__(self, owner: "Any", original: "Any", change: "Callable[..., Any]") -> None:
        self.__wrapped__, self._change = original, change
        self.__module__ = owner.__name__  # where pickle looks for it

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> "Any":
        return self.__name__

    def __call__(self, *args: "Any", **kwargs: "Any") -> "Any":
        try:  # noqa: SIM105
            args = self._change(*args)
        except (TypeError, ValueError):  # the function itself says what is wrong with the call
            pass
        return self.__wrapped__(*args, **kwargs)


def _replace(owner: "Any", name: str, change: "Callable[..., Any]") -> None:
    setattr(owner, name, _StandIn(owner, getattr(owner, name), change))


def command_line() -> str:
    """Return what this process runs, in a few words."""
    process = sys.modules.get("multiprocessing.process")
    if process is not None and process.parent_process() is not None:
        return str(process.current_process().name)
    words = getattr(sys, "orig_argv", ["python", *sys.argv])
    text = " ".join(" ".join(os.path.basename(w) if os.path.isabs(w) else w for w in words).split())
    return text if len(text) <= 60 else text[:57] + "..."


class _Waiter:
    """A finder that loads mlxnan when MLX is first asked for."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self._path = hooks, list(sys.path)
        self._package = os.path.dirname(os.path.dirname(_FILE))
        self._is_done = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if self._is_done or name not in ("mlx.core", "mlxnan.backend"):
            return None
        _imp.release_lock()  # another thread may be halfway through a module that we need
        try:
            finder = self.join()
        finally:
            _imp.acquire_lock()
        return finder and finder.find_spec(name, path, target)

    def join(self) -> "Any":
        """Join the run and return the finder that follows MLX, or note why it cannot."""
        self._is_done, folder = True, self._hooks.folder
        if not os.path.isdir(folder):  # the run is over
            return None
        before = set(sys.modules)
        try:
            return self.command().join(self._hooks, self._path)
        except Exception as error:
            for name in set(sys.modules) - before:
                if name.partition(".")[0] == "mlxnan":
                    del sys.modules[name]
            note_unfollowed(folder, f"mlxnan cannot run in it: {error}")
            return None

    def command(self) -> "Any":
        """Import `mlxnan.cli` from where the run has it, without MLX."""
        if sys.version_info < (3, 10):  # noqa: UP036
            raise ImportError("it needs Python 3.10")
        if "mlxnan" not in sys.modules:
            from _frozen_importlib import module_from_spec
            from _frozen_importlib_external import spec_from_file_location

            spec: Any = spec_from_file_location("mlxnan", self._package + "/__init__.py")
            package = sys.modules["mlxnan"] = module_from_spec(spec)
            vars(package)["_is_in_a_child"] = True
            spec.loader.exec_module(package)
        return __import__("mlxnan.cli").cli


def note_unfollowed(folder: str, reason: str) -> None:
    """Tell the run in `folder` that this child is not checked, and why."""
    draft = os.path.join(folder, f"draft-{os.getpid()}")
    try:
        with open(draft, "wb") as file:
            file.write(os.fsencode(f"{command_line()} ({reason})"))
        os.replace(draft, os.path.join(folder, UNFOLLOWED + str(os.getpid())))
    except OSError:
        pass


def _is_our_command() -> bool:
    words = getattr(sys, "argv", None) or [""]
    name = getattr(sys, "orig_argv", words)[-len(words)] if words[0] == "-m" else words[0]
    return os.path.basename(name) in ("mlxnan", "-mmlxnan")


def _start(folder: str) -> None:
    """Hide the folder, run the `sitecustomize` that it hid, and wait for MLX."""
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(":") if entry != folder]
    if rest:
        os.environ["PYTHONPATH"] = ":".join(rest)
    hooks = Hooks(folder)
    atexit.register(lambda: hooks.at_exit())  # first, so that it runs last
    waiter = _Waiter(hooks)
    del sys.modules["sitecustomize"]
    try:
        __import__("sitecustomize")  # if there is none, Python expects this very error
    finally:
        if _is_our_command():
            note_unfollowed(folder, "it reports for itself")
        else:
            hooks.install()
            if "mlx.core" in sys.modules:
                waiter.join()
            else:
                sys.meta_path.insert(0, waiter)


if __name__ == "sitecustomize":
    _start(os.path.dirname(__file__))
elif __name__ == "__main__":  # after the first process has called `os.exec*`
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(_FILE)]
    _hooks = Hooks(os.path.dirname(__file__))
    sys.exit(_Waiter(_hooks).command().resume(_hooks))

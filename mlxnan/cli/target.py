"""Finds the script or module that a command line names, and runs it as `python` would."""

import argparse
import builtins
import importlib.machinery
import os
import pkgutil
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import types
from dataclasses import dataclass
from pathlib import Path

from mlxnan.cli import imports
from mlxnan.cli.options import UsageError, require_mlx

_DATA = (".json", ".safetensors")
_ours: list[types.ModuleType] = []  # our own `__main__`, which is still running
_TAKE_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")
_IDENTITY = "import sys; print(sys.prefix, sys.hexversion)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that name a program."""
    rest = argparse.REMAINDER
    parser.add_argument("-m", dest="module", nargs=rest, help="run a module, with its arguments")
    parser.add_argument("script", nargs=rest, help="the script to run, with its arguments")


@dataclass(frozen=True)
class Target:
    """A script or a module, with its arguments."""

    name: str
    args: list[str]
    is_module: bool = False

    @staticmethod
    def of(options: argparse.Namespace) -> "Target":
        """Return the prepared target, which may be given as `python x.py` or a command."""
        is_module = options.module is not None
        # argparse ends the module's share at a `--`, which is the module's too.
        words = options.module + options.script if is_module else options.script
        words = words[1:] if words[:1] == ["--"] else words
        if words and not is_module and _is_python(words[0]):
            own = options.words[: -len(words)]
            is_module, words = _after_python(words, own)
        elif words and not is_module and not os.path.lexists(words[0]):
            if script := _installed_script(words[0], options.command):
                words = [script, *words[1:]]
            elif _may_be_module(words[0]):
                is_module = True
            elif shutil.which(words[0]):  # such as `uv` or `bash`
                raise UsageError(
                    f"cannot run {words[0]}: it is no Python program. "
                    f"Put `mlxnan {options.command}` where it starts `python`."
                )
        if not words:
            raise UsageError("give a script to run, or -m and a module")
        return Target(words[0], words[1:], is_module).prepared()

    def prepared(self) -> "Target":
        """Set `sys.argv` and `sys.path` for it and return it, or refuse one that is not there."""
        if self.is_module:
            folder = os.getcwd()
        elif self._is_package():
            folder = os.path.abspath(self.name)
        else:
            folder = os.path.dirname(os.path.realpath(self.name))
        sys.argv = [self.name, *self.args]
        sys.orig_argv = [*interpreter(), *(["-m"] if self.is_module else []), *sys.argv]
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = folder
        elif self._is_package():
            sys.path.insert(0, folder)
        imports.follow_path()
        self._check()
        return self

    def _is_package(self) -> bool:
        """Return whether it is a folder or a zip file, which runs its `__main__.py`."""
        return not self.is_module and pkgutil.get_importer(self.name) is not None

    def _check(self) -> None:
        if self.is_module:
            if not _can_find(self.name):
                raise UsageError(f"no module named {self.name}")
        elif self._is_package():
            if importlib.machinery.PathFinder.find_spec("__main__", [self.name]) is None:
                raise UsageError(f"cannot run {self.name}: it has no __main__.py")
        elif not os.access(self.name, os.R_OK):
            reason = "permission denied" if os.path.exists(self.name) else "no such file"
            raise UsageError(f"cannot run {self.name}: {reason}")

    def run(self) -> None:
        """Run it. It stays `__main__` afterwards, for its threads and exit handlers."""
        main = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins)
        if sys.version_info < (3, 14):
            main.__annotations__ = {}
        _ours.append(sys.modules["__main__"])
        sys.modules["__main__"] = main
        if "__mp_main__" in sys.modules:  # where a spawned worker's classes are looked up
            sys.modules["__mp_main__"] = main
        if self.is_module or self._is_package():
            # What `python` calls for these. `run_module` would restore `__main__` too early.
            run = runpy._run_module_as_main  # type: ignore[attr-defined]
            run(self.name if self.is_module else "__main__", alter_argv=self.is_module)
            return
        path = os.path.join(os.getcwd(), self.name)
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader)
        if sys.version_info < (3, 15):
            vars(main).update(__cached__=None)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def capture_in(options: argparse.Namespace) -> tuple[Path | None, argparse.Namespace]:
    """Return the capture that the options name, if any, and the options with those after it."""
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if options.module is not None or not words or not _is_capture(Path(words[0])):
        return None, options
    options = options.parser.parse_args(words[1:], options)
    if options.script or options.module is not None:
        raise UsageError(f"a capture takes no arguments, and got {' '.join(words[1:])}")
    return Path(words[0]), options


def _is_capture(path: Path) -> bool:
    """Return whether a path names a capture, whole or not. A folder to run has a `__main__`."""
    is_program = any(path.glob("__main__.*")) if path.is_dir() else path.suffix not in _DATA
    if is_program:  # decided here, because the reader of captures imports MLX
        return False
    require_mlx()
    from mlxnan.captures import files

    return path.is_dir() or (path.name in (files.DOCUMENT, files.TENSORS) and path.exists())


def protect_capture(capture: Path, *outputs: str | None) -> None:
    """Refuse outputs that would overwrite a capture's own files."""
    from mlxnan.captures import files

    folder = capture if capture.is_dir() else capture.parent
    own = {(folder / name).resolve() for name in (files.DOCUMENT, files.TENSORS)}
    for output in filter(None, outputs):
        if Path(output).resolve() in own:
            raise UsageError(f"{output} would overwrite the capture")


def _may_be_module(name: str) -> bool:
    """Return whether a word names a module. A missing `train.py` is only a missing file."""
    is_name = all(map(str.isidentifier, name.split("."))) and not name.endswith(".py")
    return is_name and _can_find(name)


def _can_find(module: str) -> bool:
    """Return whether a module exists, without running its packages' code unrecorded."""
    top, *parts = module.split(".")
    spec = imports.programs_spec(top, os.getcwd()) if top else None
    for part in parts:
        places = list(spec.submodule_search_locations or ()) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(part, places)
    return spec is not None


def interpreter() -> list[str]:
    """Return the words that started this Python, with its flags."""
    return sys.orig_argv[: 1 + len(_split_flags(sys.orig_argv[1:])[0])]


def _is_python(word: str) -> bool:
    is_own_file = os.path.exists(word) and os.sep not in word
    return not is_own_file and bool(re.fullmatch(r"python[\d.]*t?", os.path.basename(word)))


def _after_python(words: list[str], own: list[str]) -> tuple[bool, list[str]]:
    """Return whether `python ...` names a module, and the target with its arguments.

    `own` is our command with its options. If the interpreter has flags, it starts again with them.
    """
    flags, rest = _split_flags(words[1:])
    if not rest or rest[0] == "-" or rest[0].startswith("-c"):
        raise UsageError("give a script to run, or -m and a module; put code for -c in a file")
    again = [*flags, "-m", "mlxnan", *own, *rest]
    found = shutil.which(words[0])
    if (found or os.sep in words[0]) and not _is_this_python(found or words[0]):
        raise _elsewhere(words[0], [words[0], *again])
    if flags:
        os.execv(sys.executable, [sys.executable, *interpreter()[1:], *again])
    if rest[0].startswith("-m"):
        return True, rest[1:] if rest[0] == "-m" else [rest[0][2:], *rest[1:]]
    return False, rest


def _installed_script(name: str, command: str) -> str | None:
    """Return the path of a command such as `mlx_lm.generate`, from beside Python or from PATH."""
    path = shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)
    if path is None:
        return None
    with open(path, "rb") as file:
        head = os.fsdecode(file.read(1024))
    # pip starts Python through a line of shell where the path is long or has a space.
    line = re.match(r"#!(?:/bin/sh\n'''exec')?(.*)", head)
    python = (
        re.search(r'"(.*?python[\d.]*t?)"|(\S*python[\d.]*t?)(?!\S)', line[1]) if line else None
    )
    if python is None:
        return None
    runs_on = (python[1] or python[2]).strip("'")
    if not _is_this_python(shutil.which(runs_on) or runs_on):
        raise _elsewhere(f"{runs_on}, which runs {name},", [runs_on, "-m", "mlxnan", command, path])
    return path


def _split_flags(words: list[str]) -> tuple[list[str], list[str]]:
    flags, rest = [], list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-" and rest[0][1] not in "mc":
        word = rest.pop(0)
        if joined := re.fullmatch(r"(-[^-WXmc]+)([WXmc].*)", word):  # as in -um
            word = joined[1]
            rest.insert(0, f"-{joined[2]}")
        if word == "--":
            break
        flags.append(word)
        if word in _TAKE_A_VALUE and rest:
            flags.append(rest.pop(0))
    return flags, rest


def _is_this_python(path: str) -> bool:
    """Return whether a path runs this environment. It may be a shim, so in doubt it is asked."""
    try:
        if os.path.dirname(path) == os.path.dirname(sys.executable):
            return os.path.samefile(path, sys.executable)
        asked = [path, "-I", "-c", _IDENTITY]
        answer = subprocess.run(asked, stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError as error:
        raise UsageError(f"cannot run {path}: {error.strerror}") from error
    return os.fsdecode(answer).strip() == f"{sys.prefix} {sys.hexversion}"


def _elsewhere(python: str, command: list[str]) -> UsageError:
    return UsageError(
        f"{python} is not the Python that runs mlxnan ({sys.executable}). "
        f"Install mlxnan there, and run: {shlex.join(command)}"
    )

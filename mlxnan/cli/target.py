"""Runs a script or a module as `python` itself would."""

import argparse
import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import types
from dataclasses import dataclass
from pathlib import Path

from mlxnan.cli import command_words, imports
from mlxnan.cli.usage import UsageError, require_mlx

_DATA = (".json", ".safetensors")
_ours: list[types.ModuleType] = []  # our own `__main__`, which is still running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    rest = argparse.REMAINDER
    parser.add_argument("-m", dest="module", nargs=rest, help="run a module, with its arguments")
    parser.add_argument("script", nargs=rest, help="the script to run, with its arguments")


@dataclass(frozen=True)
class Target:
    name: str
    args: list[str]
    is_module: bool = False

    @staticmethod
    def of(options: argparse.Namespace) -> "Target":
        is_module = options.module is not None
        # argparse ends the module's share at a `--`, which is the module's too.
        words = options.module + options.script if is_module else options.script
        words = words[1:] if words[:1] == ["--"] else words
        if words and not is_module and command_words.is_python(words[0]):
            own = options.words[: -len(words)]
            is_module, words = command_words.after_python(words, own)
        elif words and not is_module and not os.path.lexists(words[0]):
            if script := command_words.installed_script(words[0], options.command):
                words = [script, *words[1:]]
            else:
                is_module = _may_be_module(words[0])
        if not words:
            raise UsageError("give a script to run, or -m and a module")
        return Target(words[0], words[1:], is_module)

    def prepare(self) -> None:
        """Set `sys.argv` and `sys.path`, and refuse a target that is not there."""
        if self.is_module:
            folder = os.getcwd()
        elif self._is_package():
            folder = os.path.abspath(self.name)
        else:
            folder = os.path.dirname(os.path.realpath(self.name))
        sys.argv = [self.name, *self.args]
        sys.orig_argv = [
            *command_words.interpreter(),
            *(["-m"] if self.is_module else []),
            *sys.argv,
        ]
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = folder
        elif self._is_package():
            sys.path.insert(0, folder)
        imports.follow_path()
        self._check()

    def _is_package(self) -> bool:
        """A folder or a zip file, which runs its `__main__.py`."""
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
        """The program stays `__main__` afterwards, for its threads and exit handlers."""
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
    """The capture that the options name, if any. It takes no arguments, so what follows is ours."""
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if options.module is not None or not words or not _is_capture(Path(words[0])):
        return None, options
    options = options.parser.parse_args(words[1:], options)
    if options.script or options.module is not None:
        raise UsageError(f"a capture takes no arguments, and got {' '.join(words[1:])}")
    return Path(words[0]), options


def _is_capture(path: Path) -> bool:
    is_program = any(path.glob("__main__.*")) if path.is_dir() else path.suffix not in _DATA
    if is_program:  # decided here, because the reader of captures imports MLX
        return False
    require_mlx()
    from mlxnan.captures import files

    return files.is_meant(path)


def spare_capture(capture: Path, *outputs: str | None) -> None:
    from mlxnan.captures import files

    folder = capture if capture.is_dir() else capture.parent
    own = {(folder / name).resolve() for name in (files.DOCUMENT, files.TENSORS)}
    for output in filter(None, outputs):
        if Path(output).resolve() in own:
            raise UsageError(f"{output} would overwrite the capture")


def _may_be_module(name: str) -> bool:
    """A missing `train.py` is a missing file, even beside a package named `train`."""
    is_name = all(map(str.isidentifier, name.split("."))) and not name.endswith(".py")
    return is_name and _can_find(name)


def _can_find(module: str) -> bool:
    """Without importing its packages, whose code must run under the recording."""
    top, *parts = module.split(".")
    spec = imports.programs_spec(top, os.getcwd()) if top else None
    for part in parts:
        places = list(spec.submodule_search_locations or ()) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(part, places)
    return spec is not None

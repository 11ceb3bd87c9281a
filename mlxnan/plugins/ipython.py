"""`%load_ext mlxnan`, which watches every later cell, and `%%mlxnan`, which watches one."""

import argparse
import ast
import shlex
import sys
from contextlib import ExitStack
from typing import Any, NoReturn

from mlxnan.core import notebook
from mlxnan.core.source import frames
from mlxnan.monitor.monitor import Monitor
from mlxnan.monitor.policy import NonFiniteError, Policy
from mlxnan.monitor.watch import watching
from mlxnan.record.patch import recording_with_others


class _Cells(Monitor):
    """One recording for all cells, since a NaN may show many cells after its origin."""

    def __init__(self, shell: Any) -> None:
        super().__init__(_policy(""))
        self._shell, self._ending = shell, ExitStack()
        self._ending.callback(self.recorder.registry.clear)
        self._ending.enter_context(recording_with_others(self.recorder))
        self._before_cell()
        for event in ("pre_run_cell", self._before_cell), ("post_run_cell", self._after_cell):
            shell.events.register(*event)
            self._ending.callback(shell.events.unregister, *event)

    def stop(self) -> None:
        self._ending.close()

    def _before_cell(self, info: Any = None) -> None:
        self._earlier_evaluations = self.evaluations

    def _after_cell(self, result: Any) -> None:
        """Judge what the cell only tested. A missing value may yet be masked in a later one."""
        own_error = result.error_in_exec if result is not None else None
        try:
            if isinstance(own_error, Exception) and not isinstance(own_error, NonFiniteError):
                self.conclude_suspects(after=self._earlier_evaluations)
            self.conclude_tested()
        except NonFiniteError as error:
            self._shell.showtraceback()
            if result is not None:
                result.error_in_exec = own_error or error  # so that "run all" stops here


_watched: list[_Cells] = []


def load(shell: Any) -> None:
    """Watch every later cell."""
    add_magic(shell)
    if not _watched:
        _watched.append(_Cells(shell))


def unload() -> None:
    """Stop watching every cell."""
    while _watched:
        _watched.pop().stop()


def add_magic(shell: Any) -> None:
    """Make `%%mlxnan` known."""
    shell.register_magic_function(_watch_cell, "cell", "mlxnan")


def _watch_cell(line: str, cell: str) -> None:
    """Watch this cell: %%mlxnan [--on-nan warn|skip] [--no-strict] [--capture DIR]"""
    __tracebackhide__ = True  # from IPython
    shell, policy = notebook.shell(), _policy(line)
    numbers = (notebook.cell_number(frame.f_code.co_filename) for frame in frames(sys._getframe()))
    skipped = 1 + len(cell) - len(cell.lstrip("\n"))  # the magic's own line, and blank ones
    source = "\n" * skipped + shell.transform_cell(cell)
    name = shell.compile.cache(source, next(filter(None, numbers), 0))
    tree = shell.transform_ast(shell.compile.ast_parse(source, name))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    with watching(policy):
        exec(shell.compile(tree, name, "exec"), shell.user_global_ns, shell.user_ns)
        if last is not None:
            # As a prompt's input, so that its value is shown, and so evaluated, inside the block.
            is_quiet = cell.rstrip().endswith(";")
            rest, mode = (
                (ast.Module([last], []), "exec")
                if is_quiet
                else (ast.Interactive([last]), "single")
            )
            exec(shell.compile(rest, name, mode), shell.user_global_ns, shell.user_ns)


class _Options(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise sys.modules["IPython.core.error"].UsageError(f"{self.prog}: {message}")


def _policy(line: str) -> Policy:
    parser = _Options("%%mlxnan", add_help=False)
    parser.add_argument("--on-nan", choices=("raise", "warn", "skip"), default="raise")
    parser.add_argument("--no-strict", action="store_true")
    parser.add_argument("--capture")
    options = parser.parse_args(shlex.split(line))
    policy = Policy(options.on_nan, options.capture, not options.no_strict)
    policy.on_origin = None  # it would go to the terminal that started the kernel
    return policy

"""Bad usage gets one line and status 2."""

import argparse
import importlib
import sys
from typing import Any, NoReturn


class UsageError(Exception):
    """The command line asks for something that cannot be done."""


def require_mlx() -> None:
    """Load MLX, and refuse one that is missing or too old."""
    try:
        importlib.import_module("mlxnan.backend")
    except ImportError as error:
        raise UsageError(str(error)) from error


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """As for `python`, all that follows `-mname` is the module's."""
        words, at = list(sys.argv[1:] if args is None else args), 0
        while at < len(words) and words[at].startswith("--"):
            action = self._option_string_actions.get(words[at])
            at += 1 if "=" in words[at] or (action and action.nargs == 0) else 2
        if at < len(words) and words[at].startswith("-m") and words[at] != "-m":
            words[at : at + 1] = ["-m", words[at][2:]]
        return super().parse_known_args(words, namespace)

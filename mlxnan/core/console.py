"""Where and how mlxnan writes while a program runs, which may be drawing a progress bar."""

import os
import sys
from typing import Any, TextIO, cast

from rich.console import Console
from rich.file_proxy import FileProxy
from rich.text import Text


def stream() -> TextIO | None:
    """The real stderr, unless a live display of rich would draw over what is written there.

    Such a display, as of mlx-lm's trainer, puts a proxy in `sys.stderr` that prints above it.
    """
    if isinstance(sys.stderr, FileProxy) and _one_terminal():
        return cast(TextIO, _Through(sys.stderr))
    return sys.__stderr__


def _one_terminal() -> bool:
    """The proxy prints to stdout, which is ours to use only where it makes no difference."""
    return os.isatty(1) and os.isatty(2) and os.path.sameopenfile(1, 2)


class _Through:
    """A rich console would see that it was given a proxy, and write past it."""

    def __init__(self, proxy: Any) -> None:
        self.write, self.flush, self.encoding = (
            proxy.write,
            proxy.flush,
            proxy.rich_proxied_file.encoding,
        )

    def isatty(self) -> bool:
        return True


_WIDEST = 100


def stderr_console() -> Console:
    return _console(stream())


def stdout_console() -> Console:
    """For a command that runs no program, which would own stdout."""
    return _console(sys.stdout)


def _console(file: TextIO | None) -> Console:
    """Rich takes care of `NO_COLOR`, pipes and `COLUMNS`."""
    console = Console(file=file, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = int(min(console.width, 80))
    console.width = min(console.width, _WIDEST)
    return console


def literal(text: str, style: str = "") -> Text:
    """Names and source lines are the user's: no markup or control character in them may act."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text), style)

"""Where and how mlxnan writes while a program runs, which may be drawing a progress bar."""

import os
import sys
from typing import TextIO, cast

from rich.console import Console
from rich.file_proxy import FileProxy
from rich.text import Text

WIDTH = 80  # columns, however wide the terminal is


def stream() -> TextIO | None:
    """Return the real stderr, unless a live display of rich would draw over what is written there.

    Such a display, as of mlx-lm's trainer, puts a proxy in `sys.stderr` that prints above it.
    """
    if isinstance(sys.stderr, FileProxy) and _one_terminal():
        return cast(TextIO, _Through(sys.stderr))
    return sys.__stderr__


def _one_terminal() -> bool:
    """Return whether stdout, to which the proxy prints, is the same terminal as stderr."""
    return os.isatty(1) and os.isatty(2) and os.path.sameopenfile(1, 2)


class _Through:
    """Wraps the proxy, because a rich console that is given one writes past it."""

    def __init__(self, proxy: FileProxy) -> None:
        self.write, self.flush = proxy.write, proxy.flush
        self.encoding = getattr(proxy.rich_proxied_file, "encoding", None)

    def isatty(self) -> bool:
        return True


def stderr_console() -> Console:
    return console_on(stream())


def console_on(file: TextIO | None) -> Console:
    """Make a console. Rich takes care of `NO_COLOR`, pipes and `COLUMNS`."""
    console = Console(file=file, highlight=False, markup=False, emoji=False)
    console.width = min(console.width, WIDTH)
    return console


def literal(text: str, style: str = "") -> Text:
    """Return text in which no markup or control character acts, since names are the user's."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text), style)

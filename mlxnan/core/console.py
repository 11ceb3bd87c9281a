"""Where and how mlxnan writes while a program runs, which may be drawing a progress bar."""

import io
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


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Drop the text. Rich would send the program's stdout to /dev/null, and exit."""


def stderr_console() -> Console:
    return console_on(stream())


def console_on(file: TextIO | None) -> Console:
    """Make a console. Rich takes care of `NO_COLOR`, pipes and `COLUMNS`."""
    file = file or io.StringIO()  # for a missing stderr, rich would take the program's stdout
    console = _Console(file=file, highlight=False, markup=False, emoji=False)
    console.width = min(console.width, WIDTH)
    return console


def literal(text: str, style: str = "") -> Text:
    """Return text in which no markup or control character acts, since names are the user's."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text), style)


def print_line(line: str, file: TextIO | None = None) -> None:
    """Print one line of a command's own output, as `literal` spells it."""
    print_text(literal(line).plain + "\n", file)


def print_text(text: str, file: TextIO | None = None) -> None:
    """Print a command's own output, by default to stdout, in whatever encoding that has."""
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    try:
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        print(text, end="", file=file, flush=True)
    except BrokenPipeError:  # under `| head`, the status and the files are still wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())

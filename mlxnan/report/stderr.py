"""Where mlxnan writes while a program runs, which may be drawing a progress bar."""

import os
import sys
from typing import Any, TextIO, cast

from rich.file_proxy import FileProxy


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

"""The `mlxnan` command: words go in, and a report and an exit status come out.

Read `bisect.py` first, then `launch.py` and `supervisor.py`. Each command's file has `SUMMARY`,
`add_arguments` and `run`. A command that runs a program imports neither MLX nor numpy until the
program does, so what needs them is imported inside functions.
"""

import sys

from mlxnan.cli import imports


def main(argv: list[str] | None = None) -> int:
    """Run a command. Without `argv`, it is the process's own, and takes charge of its imports."""
    if argv is None:
        imports.keep_apart()  # first, because the user may have an `argparse.py`
    from mlxnan.cli import commands

    return commands.run(list(sys.argv[1:] if argv is None else argv))

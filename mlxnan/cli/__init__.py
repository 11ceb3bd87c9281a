"""The `mlxnan` command: words go in, and a report and an exit status come out.

Read `bisect.py` first, then `launch.py` and `supervisor.py`. Each command's file has `SUMMARY`,
`add_arguments` and `run`. A command that runs a program imports neither MLX nor numpy until the
program does, so what needs them is imported inside functions.
"""

import sys

from mlxnan.cli import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mlxnan.cli.import_hook import ImportHook
    from mlxnan.cli.startup import Hooks


def main(argv: list[str] | None = None) -> int:
    """Run a command. Without `argv`, it is the process's own, and takes charge of its imports."""
    if argv is None:
        imports.keep_apart()  # first, because the user may have an `argparse.py`
    from mlxnan.cli import commands

    return commands.run(list(sys.argv[1:] if argv is None else argv))


def join(hooks: "Hooks", path: list[str]) -> "ImportHook":
    """Check this child process, which began with `path` and is about to import MLX."""
    imports.keep_apart(path)
    imports.follow_path()
    try:
        from mlxnan.cli import launch

        return launch.join(hooks)
    except Exception:
        imports.end()
        raise


def resume(hooks: "Hooks") -> int:
    """Go on with a run whose root process has called `os.exec*`, and return its status."""
    from mlxnan.cli import launch

    return launch.resume(hooks)

"""The `--plan` option: reads the plan before the program starts, and applies it once MLX is in."""

from typing import TYPE_CHECKING, NoReturn

from mlxnan.cli import process
from mlxnan.cli.options import UsageError
from mlxnan.core.exit_status import set_status
from mlxnan.core.precision_plan import Plan
from mlxnan.planning import file

if TYPE_CHECKING:  # it imports MLX
    from mlxnan.planning.automatic import Applier


def read(path: str) -> Plan:
    """Return the plan in a file, or refuse the command."""
    try:
        return file.read(path)
    except file.PlanError as error:
        raise UsageError(str(error)) from error


def install(plan: Plan) -> "Applier":
    """Apply a plan to the program's models from now on."""
    from mlxnan.planning.automatic import Applier

    applier = Applier(plan, _refuse)
    applier.install()
    return applier


def say(line: str) -> None:
    """Write one line to stderr, after the program's own output."""
    from mlxnan.core.console import literal  # a run that says nothing need not load rich

    process.flush()
    process.write_stderr(f"mlxnan: {literal(line).plain}\n")


def _refuse(reason: str) -> NoReturn:
    say(reason)
    set_status(2)  # even if the program catches the exit, or this is not its main thread
    raise SystemExit(2)

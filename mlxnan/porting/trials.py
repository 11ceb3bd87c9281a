"""A change to the port, to be tried in a forced run of one module."""

from collections.abc import Callable
from dataclasses import dataclass

from mlxnan.porting.calls import Arguments, Call
from mlxnan.porting.mlx_model import Edit
from mlxnan.report.sections.comparison import Cause


@dataclass(frozen=True)
class Trial:
    """An edit of a module, or other arguments for it."""

    call: Call  # that is to blame if the change makes the port agree
    causes: Callable[[], list[Cause]]  # what to say then
    edit: Edit | None = None
    arguments: Arguments | None = None

    @classmethod
    def of(
        cls, call: Call, cause: Cause, edit: Edit | None, arguments: Arguments | None = None
    ) -> "Trial":
        """Return a trial whose cause is known beforehand."""
        return cls(call, lambda: [cause], edit, arguments)

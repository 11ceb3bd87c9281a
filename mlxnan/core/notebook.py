"""What mlxnan asks of IPython, if the program runs in it. It never imports it."""

import re
import sys
from typing import Any


def shell() -> Any:
    """Return the running IPython shell, or None."""
    find = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return find() if find else None


def cell_number(file: str) -> int | None:
    """Return the number in the prompt of the cell whose code has this file name."""
    name_of = getattr(getattr(shell(), "compile", None), "format_code_name", None)
    digits = re.search(r"\d+", name[1]) if name_of and (name := name_of(file)) else None
    return int(digits[0]) if digits else None

"""Importing this says what to install when MLX cannot be loaded, or is too old."""

import os
import re
import sys
from typing import NoReturn

OLDEST = (0, 26, 2)


def _is_our_command() -> bool:
    """The package is imported before the command starts, so the command cannot catch this."""
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "mlxnan"
    return bool(sys.argv) and os.path.basename(sys.argv[0]) == "mlxnan"


def _refuse(advice: str) -> NoReturn:
    if _is_our_command():
        print(f"mlxnan: {advice}", file=sys.stderr)
        raise SystemExit(2) from None
    raise ImportError(advice)


try:
    import mlx.core as mx
except ImportError as error:
    _refuse(
        "MLX has no back end here. Install mlxnan with its cpu extra, mlxnan[cpu], "
        f"or add one of MLX's own, such as mlx[cuda12] ({error})"
    )

_found = getattr(mx, "__version__", "0.0")  # the first releases have none
# A build from source adds to the three numbers, as in 0.29.0.dev20250820+e7c6e1d.
VERSION = tuple(map(int, re.findall(r"\d+", _found)[:3]))
if VERSION < OLDEST:
    _refuse(
        f"mlxnan needs MLX {'.'.join(map(str, OLDEST))} or newer, and this is MLX {_found}. "
        "Upgrade it with `pip install --upgrade mlx`."
    )

"""Importing this says what to install when MLX cannot be loaded."""

import os
import sys


def _is_our_command() -> bool:
    """The package is imported before the command starts, so the command cannot catch this."""
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "mlxnan"
    return bool(sys.argv) and os.path.basename(sys.argv[0]) == "mlxnan"


try:
    import mlx.core  # noqa: F401
except ImportError as error:
    _ADVICE = (
        "MLX has no back end here. Install mlxnan with its cpu extra, mlxnan[cpu], "
        f"or add one of MLX's own, such as mlx[cuda12] ({error})"
    )
    if _is_our_command():
        print(f"mlxnan: {_ADVICE}", file=sys.stderr)
        raise SystemExit(2) from None
    raise ImportError(_ADVICE) from error

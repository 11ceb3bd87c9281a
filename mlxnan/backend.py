"""Imports MLX, and says what to install if it cannot be loaded or is too old.

It also sets what MLX must know before its first stream.
"""

import os
import re

OLDEST = (0, 26, 2)


try:
    import mlx.core as mx
except ImportError as error:
    raise ImportError(
        "MLX has no back end here. Install mlxnan with its cpu extra, mlxnan[cpu], "
        f"or add one of MLX's own, such as mlx[cuda12] ({error})"
    ) from error

_found = getattr(mx, "__version__", "0.0")  # the first releases have none
# A build from source adds to the three numbers, as in 0.29.0.dev20250820+e7c6e1d.
VERSION = tuple(map(int, re.findall(r"\d+", _found)[:3]))
if VERSION < OLDEST:
    raise ImportError(
        f"mlxnan needs MLX {'.'.join(map(str, OLDEST))} or newer, and this is MLX {_found}. "
        "Upgrade it with `pip install --upgrade mlx`."
    )

# On CUDA, MLX raises once a stream has run 800 distinct graphs in its lifetime. A diagnosis adds
# many, and would leave the program to fail. MLX reads this whenever a thread starts a stream.
_THRASHING_CHECK = "MLX_ENABLE_CACHE_THRASHING_CHECK"
if hasattr(mx, "cuda") and mx.cuda.is_available():
    os.environ.setdefault(_THRASHING_CHECK, "0")

"""Small tools for every other package, which import neither MLX nor the rest of mlxnan.

They give source places, the time budget, bisection, console output, and safety around signals
and threads. Read `source.py` first: its `Place` and `Origin` are what a diagnosis finds.
"""

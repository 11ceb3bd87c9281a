"""Turns the program's MLX calls into graphs, without changing what they compute.

In: the calls that `patch/` intercepts. Out: an `Evaluation` for each `mx.eval`, and a `Trace` for
each trace of a compiled function. Read `patch.py` first, then `recorder.py`.
"""

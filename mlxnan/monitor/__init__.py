"""The public functions, and what happens around a running program.

The program's calls and evaluations go in. A fault comes out as `on_nan` asks: an error, a
warning or a skipped call. Read `alarm.py` first, then `monitor.py` for `watch` and `bisect`,
and `compile.py` for a guard. Each has a file for `on_nan="skip"`: `skip_steps.py`, `skip_calls.py`.
"""

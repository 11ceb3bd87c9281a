"""Runs a recorded graph again, as it was or with edits, within limits of time and memory.

A `Graph` goes in, and arrays come out. Read `interpreter.py` first. `taps.py` and `tapped_run.py`
observe every array, `observed.py` keeps or recomputes them, `edits.py` changes the program,
`symptom.py` tells whether it still fails, and `sandbox.py` runs compiled replays in a child.
"""

"""Checks for faults that leave every result finite: an index out of range, or a swallowed NaN.

A graph goes in before it runs. A `BadIndex` or a `Swallow` comes out, which `diagnose` turns
into a fault. Read `inspection.py` first; the other files are its steps.
"""

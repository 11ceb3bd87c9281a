"""Tries small edits of the source on a replay, and measures what each does to the results.

The causal path of a fault goes in, and the report's `Fix` rows come out. Read `candidates.py`
first: it proposes edits, which `trials.py` runs.
"""

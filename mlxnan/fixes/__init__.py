"""Tries small edits of the source on a replay, and tells a cure from what only hides the fault.

The causal path of a fault goes in, and the report's `Fix` rows come out. Read `candidates.py`
first: it proposes edits, as `stable.py` and `at_upstream.py` do, which `trials.py` runs and judges.
"""

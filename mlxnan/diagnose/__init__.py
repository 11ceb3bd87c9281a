"""The pipeline from an evaluation to a report.

`detect.py` and `silent_faults.py` take an `Evaluation` and give a `Fault`, or None. `explain.py`
takes the fault through its `STEPS` and gives a `Report`. Read `detect.py` first. A capture takes
the same path from `what_if.py`.
"""

"""Finds the random draws that make a step fail, and estimates how often they will.

An evaluation goes in, and the report's `Noise` section and hazards come out: from `noise.py`
after a fault, and from `audit.py` for a healthy run. Read `quantiles.py` first, then
`forced_draws.py` and `assessment.py`.
"""

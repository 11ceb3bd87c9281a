"""Keeps the losses, magnitudes and last steps of a run, to show whether and why it diverged.

Evaluations go in through `sources.py`. Read `log.py` first for the `History` section of a report,
and `training.py` and then `divergence.py` for the `Divergence` section.
"""

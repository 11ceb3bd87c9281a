"""Keeps the losses and magnitudes of healthy calls, to show how a run grew before it failed.

Evaluated outputs go in, and the `History` section of a report comes out. Read `log.py` first;
`sources.py` chooses what goes into a log.
"""

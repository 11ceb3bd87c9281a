"""Keeps the losses and magnitudes of healthy calls, to show how a run grew before it failed.

Evaluated outputs go in, and the `History` section of a report comes out. All is in `log.py`:
read `HistoryLog` first, then the two classes that choose what goes into one.
"""

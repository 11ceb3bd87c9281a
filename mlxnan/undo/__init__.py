"""Undoes a training step of a program that was not written for it.

In: a `Step`, which knows where the program kept its arrays before. Out: those arrays, with their
old values again. Read `step.py` first, then `rollback.py`.
"""

"""Finds where a non-finite value began, and why. docs/internals/origin-search.md has an example.

A graph and the bad elements of its results go in. An `Origin` comes out: the op, the cause and
the path to the result. Read `propagation.py` first, then `births.py` and `search.py`.
"""

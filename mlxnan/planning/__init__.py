"""Finds the smallest float32 plan for a program in half precision, and applies one.

In: the evaluations of a run. Out: a `Plan`, and its file. Read `search.py` first, then `casts.py`.
`apply.py` carries a plan out on real modules, and needs no recording.
"""

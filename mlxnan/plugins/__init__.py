"""Watches programs that another tool runs. Each tool loads its own file, and none is a dependency.

Tests or notebook cells go in, and failures that show a `Report` come out.
Read `pytest_hooks.py` first, and then `ipython.py`.
"""

"""Finds results that are finite but wrong, for `bisect --verify`.

Healthy evaluations go in, and out comes the report of a wrong value, or an account of what was
checked. Read `verifier.py` first.
"""

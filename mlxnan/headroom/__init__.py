"""Measures how near each layer comes to overflowing float16.

The taps of a replay go in, and `Peaks` comes out: each layer's largest activation and gradient,
without the constants of masks. Read `peaks.py` first.
"""

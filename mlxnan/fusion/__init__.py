"""Explains faults that only a compiled run has: a wrong fused kernel, or a stale trace.

A failure test goes in. Out come the fewest ops that fail, a workaround and a reproducer.
Read `isolation.py` first, then `shrink.py`, which is delta debugging over a compiled function.
`stale_trace.py` stands apart: it traces again to find what a trace froze.
"""

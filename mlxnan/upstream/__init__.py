"""Follows an origin's operand back to the op at which it went wrong while it was still finite.

A causal path goes in, and a proven `Finding` comes out, or none if the operand is ordinary. Read
`search.py` first. It compares `tensors.py` with `exact.py`, and `proof.py` replays the finding.
"""

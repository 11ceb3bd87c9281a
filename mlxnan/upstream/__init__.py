"""Follows an origin's operand back to the op at which it went wrong while it was still finite.

A causal path goes in, and a proven `Finding` comes out, or none if the operand is ordinary. Read
`search.py` first. It walks over `tensors.py`, against `exact.py`, and `proof.py` has the last word.
"""

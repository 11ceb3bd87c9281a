"""Faults of compilation: which kernel, which ops, and what a trace froze."""

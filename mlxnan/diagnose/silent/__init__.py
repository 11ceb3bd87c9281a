"""Faults that leave every result finite: an index out of range, and a NaN that an op swallows."""

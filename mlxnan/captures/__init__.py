"""The format in which a failing evaluation is saved, and the look-up of values in one.

`files.write` takes `Contents` and makes a folder. `files.read` gives them back, and trusts nothing
in that folder. Read `schema.py` first.
"""

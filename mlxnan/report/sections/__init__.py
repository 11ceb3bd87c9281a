"""The optional parts of a report, one to a file. Read `ranks.py` first, which is the smallest.

Each is a frozen dataclass that subclasses `Section`, names its `json_field` and yields its `rows`.
A step of the diagnosis adds it with `report.with_section`, and every view then shows it.
"""

"""What a diagnosis found, as data, and its three views: text, JSON and an HTML page.

Typed facts go in, and all wording is made here. Nothing here runs MLX. Read `findings.py` for the
data, and then `rows.py` for what is said of it. `text.py` and `page/` only lay those rows out.
"""

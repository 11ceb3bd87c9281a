"""The recorded program as data, and what can be learnt from it without a replay.

`record/` and `captures/` build these graphs, and every analysis reads them. Read `nodes.py` first.
The walks are in `walk.py`, and the facts about particular ops in `ops.py`.
"""

"""Places a fault in the user's model and data: the layer, the weight, the token, the batch row.

A `ReplayedFault` and its report go in, and the report comes out with one more section. The
entry points are `model_location.py`, to read first, and `batch_rows.py`.
"""

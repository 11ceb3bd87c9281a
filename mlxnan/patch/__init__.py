"""The only code that changes MLX. It knows nothing of graphs or of NaN.

In: an `Interceptor`, which gives a handler for each name of MLX's API. Out: a block in which every
call of that name goes to its handler, and after which MLX is as it was. Read `install.py` first.
"""

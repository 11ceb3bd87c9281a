"""Integer positions meet bfloat16 frequencies, in a table that is used later."""

import mlx.core as mx

frequencies = (10000 ** -mx.linspace(0, 1, 8)).astype(mx.bfloat16)
angles = mx.arange(2048)[:, None] * frequencies  # ORIGIN
mx.eval(angles)
queries = mx.ones((2048, 8), mx.bfloat16)
rotated = queries * mx.cos(angles)
print("right" if (rotated[2001] != rotated[2002]).any() else "wrong")

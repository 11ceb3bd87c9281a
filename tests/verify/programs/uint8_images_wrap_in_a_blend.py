"""Two bright uint8 images are added before they are halved."""

import mlx.core as mx

a, b = mx.full((4, 4), 200, mx.uint8), mx.full((4, 4), 180, mx.uint8)
both = a + b  # ORIGIN
print("right" if (both / 2).mean().item() == 190 else "wrong")

"""Each addition rounds away, and the compensation keeps it."""

import mlx.core as mx

total, carry = mx.array(1024, mx.bfloat16), mx.array(0, mx.bfloat16)
for _ in range(400):
    term = 0.25 - carry
    new = total + term
    carry = (new - total) - term
    total = new
    mx.eval(total, carry)
print(total.item())

import mlx.core as mx

betas = mx.linspace(1e-4, 0.02, 1000).astype(mx.bfloat16)
alphas = 1 - betas  # UPSTREAM
kept = mx.cumprod(alphas)
print(mx.rsqrt(1 - kept[0]).item())  # ORIGIN

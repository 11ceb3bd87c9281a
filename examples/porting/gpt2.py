"""Ports GPT-2 from transformers to MLX, with three common mistakes. `--fix` mends them.

It needs PyTorch and transformers. The model is tiny and random, so nothing is downloaded.
"""

import sys

import mlx.core as mx
import mlx.nn as nn
import torch
from transformers import GPT2Config, GPT2Model

import mlxnan

FIX = "--fix" in sys.argv
WIDTH, HEADS, LAYERS, WORDS = 64, 4, 3, 100


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale = (WIDTH // HEADS if FIX else WIDTH) ** -0.5

    def __call__(self, x):
        q, k, v = self.c_attn(x).reshape(*x.shape[:2], 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        y = mx.fast.scaled_dot_product_attention(q, k, v, scale=self.scale, mask="causal")
        return self.c_proj(y.transpose(0, 2, 1, 3).flatten(2))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_fc, self.c_proj = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def __call__(self, x):
        return self.c_proj((nn.gelu_approx if FIX else nn.gelu)(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(WIDTH), Attention()
        self.ln_2, self.mlp = nn.LayerNorm(WIDTH), MLP()

    def __call__(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(WORDS, WIDTH), nn.Embedding(1024, WIDTH)
        self.h, self.ln_f = [Block() for _ in range(LAYERS)], nn.LayerNorm(WIDTH)

    def __call__(self, ids):
        x = self.wte(ids) + self.wpe(mx.arange(ids.shape[1]))
        for block in self.h:
            x = block(x)
        return self.ln_f(x)


def converted(name, tensor):
    """GPT-2 stores each linear layer transposed, and a square one loads either way."""
    weight = mx.array(tensor.numpy())
    is_linear = ".c_" in name and weight.ndim == 2
    return weight.T if is_linear and (FIX or weight.shape[0] != weight.shape[1]) else weight


torch.manual_seed(0)
sizes = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "vocab_size": WORDS}
config = GPT2Config(**sizes, initializer_range=0.1, bos_token_id=0, eos_token_id=0)
reference = GPT2Model(config).eval()

model = GPT2()
model.load_weights([(name, converted(name, x)) for name, x in reference.state_dict().items()])
model.eval()

report = mlxnan.compare(model, reference, (mx.array([[5, 81, 13, 2, 47, 66, 30, 9]]),))
print(report)
sys.exit(report.found)

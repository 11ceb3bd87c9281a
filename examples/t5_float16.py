"""google/flan-t5-small in float16. It was trained in bfloat16, and its feed-forward overflows.

    mlxnan bisect examples/t5_float16.py
    python examples/t5_float16.py --fix     # `wo` and the residual in float32

Needs `pip install huggingface_hub tokenizers`, and downloads 310 MB once.
"""

import math
import re
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

FIX = "--fix" in sys.argv
REPO = "google/flan-t5-small"
VOCABULARY, WIDTH, HIDDEN, HEADS, HEAD_WIDTH, BLOCKS, BUCKETS = 32128, 512, 1024, 6, 64, 8, 32


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.RMSNorm):
    def __call__(self, x):
        return mx.fast.rms_norm(x, self.weight, 1e-6).astype(self.weight.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.o = Norm(WIDTH), linear(HEADS * HEAD_WIDTH, WIDTH)
        self.q, self.k, self.v = (linear(WIDTH, HEADS * HEAD_WIDTH) for _ in range(3))

    def __call__(self, x, bias=0, memory=None):
        x = self.norm(x)
        memory = x if memory is None else memory
        q, k, v = (
            mx.unflatten(y, -1, (HEADS, -1)).swapaxes(1, 2)
            for y in (self.q(x), self.k(memory), self.v(memory))
        )
        weights = mx.softmax(q @ k.swapaxes(2, 3) + bias, axis=-1, precise=True)
        return self.o((weights @ v).swapaxes(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.wo = Norm(WIDTH), linear(HIDDEN, WIDTH)
        self.wi_0, self.wi_1 = linear(WIDTH, HIDDEN), linear(WIDTH, HIDDEN)

    def __call__(self, x):
        x = self.norm(x)
        return self.wo(nn.gelu_approx(self.wi_0(x)) * self.wi_1(x))


class Block(nn.Module):
    def __init__(self, decodes):
        super().__init__()
        self.attention, self.ff = Attention(), FeedForward()
        self.cross = Attention() if decodes else None

    def __call__(self, x, bias, memory):
        x = x + self.attention(x, bias)
        if memory is not None:
            x = x + self.cross(x, memory=memory)
        return x + self.ff(x)


def bucket(distance, decodes):
    """Near distances have a bucket each, and those up to 128 share the rest by their logarithm."""
    count = BUCKETS if decodes else BUCKETS // 2
    near, size = count // 2, abs(distance)
    if size >= near:
        size = min(count - 1, near + int(math.log(size / near, 128 / near) * near))
    return size + (count if distance > 0 and not decodes else 0)


class Stack(nn.Module):
    def __init__(self, decodes):
        super().__init__()
        self.positions, self.norm = nn.Embedding(BUCKETS, HEADS), Norm(WIDTH)
        self.blocks = [Block(decodes) for _ in range(BLOCKS)]

    def __call__(self, x, memory=None):
        decodes, places = memory is not None, range(x.shape[1])
        buckets = mx.array([[bucket(key - query, decodes) for key in places] for query in places])
        bias = self.positions(buckets).transpose(2, 0, 1)
        if decodes:
            bias = mx.where(mx.tri(len(places), len(places), 0), bias, -mx.inf)
        for block in self.blocks:
            x = block(x, bias, memory)
        return self.norm(x)


class T5(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.lm_head = nn.Embedding(VOCABULARY, WIDTH), linear(WIDTH, VOCABULARY)
        self.encoder, self.decoder = Stack(decodes=False), Stack(decodes=True)


RENAMES = {
    r"block\.0\.layer\.0\.SelfAttention\.relative_attention_bias": "positions",
    r"layer\.0(\.SelfAttention)?": "attention",
    r"(decoder\.block\.\d)\.layer\.1(\.EncDecAttention)?": r"\1.cross",
    r"layer\.\d(\.DenseReluDense)?": "ff",
    r"(final_)?layer_norm": "norm",
    r"block\.": "blocks.",
}
weights = []
for name, weight in mx.load(hf_hub_download(REPO, "model.safetensors")).items():
    for old, new in RENAMES.items():
        name = re.sub(old, new, name)
    # A float32 `wo` makes the residual float32 too. Each norm casts back.
    weights.append((name, weight if FIX and ".wo." in name else weight.astype(mx.float16)))
model = T5().load_weights(weights)
mx.eval(model.parameters())
del weights

tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json"))
source = mx.array([tokenizer.encode("translate English to German: That is good.").ids])
memory = model.encoder(model.shared(source))
mx.eval(memory)


def logits(tokens):
    return model.lm_head(model.decoder(model.shared(mx.array([tokens])), memory))[0]


tokens = [0]
while len(tokens) < 8 and tokens[-1] != 1:
    tokens.append(logits(tokens)[-1].argmax().item())
print("translation:", tokenizer.decode(tokens))

target = tokenizer.encode("Das ist prima.").ids
model.freeze().decoder.blocks[-1].ff.wo.unfreeze()
optimizer = optim.SGD(learning_rate=100.0)


def loss_fn():
    scores = logits([0, *target[:-1]]).astype(mx.float32)
    return nn.losses.cross_entropy(scores, mx.array(target), reduction="mean")


for step in range(1, 4):
    loss, grads = nn.value_and_grad(model, loss_fn)()
    optimizer.update(model, grads)
    print(f"step {step}  loss {loss.item():.4f}")

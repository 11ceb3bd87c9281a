"""Real models that fail in float16, as a program for `plan.py`. It knows nothing of mlxnan.

python benchmarks/half_models.py google/flan-t5-small --prompts 0
"""

import argparse
import json
import math
import re
import time
from fnmatch import fnmatch
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from huggingface_hub import hf_hub_download
from mlx.utils import tree_flatten
from tokenizers import Tokenizer

# Each with the answer that T5's decoder is fed, so that all runs score the same tokens.
PROMPTS = [
    ("translate English to German: That is good.", "Das ist gut."),
    ("translate English to French: Where is the station?", "Où est la gare?"),
    ("What is the capital of Italy?", "Rome"),
    ("summarize: It rained all day, so the match was put off.", "No match"),
    ("Is 17 larger than 9?", "yes"),
    ("Review: a dull, endless film. Sentiment?", "negative"),
    ("def add(a, b): return", "a + b"),
    ("Wie spät ist es?", "Drei Uhr"),
    ("The opposite of cold is", "hot"),
    ("!!! ??? ...", "what"),
    ("cola sentence: The boys is running.", "unacceptable"),
]


def split_heads(x, heads):
    return mx.unflatten(x, -1, (heads, -1)).swapaxes(1, 2)


def attend(q, k, v, bias):
    weights = mx.softmax(q @ k.swapaxes(2, 3) + bias, axis=-1, precise=True)
    return (weights @ v).swapaxes(1, 2).flatten(2)


class T5Norm(nn.RMSNorm):
    def __call__(self, x):
        y = mx.fast.rms_norm(x, self.weight, 1e-6)
        return y.astype(self.weight.dtype) if options.by_hand else y


class T5Attention(nn.Module):
    def __init__(self):
        super().__init__()
        width, inner = config["d_model"], config["d_kv"] * config["num_heads"]
        self.norm, self.o = T5Norm(width), nn.Linear(inner, width, bias=False)
        self.q, self.k, self.v = (nn.Linear(width, inner, bias=False) for _ in range(3))

    def __call__(self, x, bias=0, memory=None):
        x = self.norm(x)
        memory = x if memory is None else memory
        parts = self.q(x), self.k(memory), self.v(memory)
        return self.o(attend(*(split_heads(y, config["num_heads"]) for y in parts), bias))


class T5FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        width, hidden = config["d_model"], config["d_ff"]
        self.norm, self.wo = T5Norm(width), nn.Linear(hidden, width, bias=False)
        is_gated = "gated" in config.get("feed_forward_proj", "")
        for name in ("wi_0", "wi_1") if is_gated else ("wi",):
            self[name] = nn.Linear(width, hidden, bias=False)

    def __call__(self, x):
        x = self.norm(x)
        if "wi" in self:
            return self.wo(nn.relu(self.wi(x)))
        return self.wo(nn.gelu_approx(self.wi_0(x)) * self.wi_1(x))


class T5Block(nn.Module):
    def __init__(self, decodes):
        super().__init__()
        self.attention, self.ff = T5Attention(), T5FeedForward()
        self.cross = T5Attention() if decodes else None

    def __call__(self, x, bias, memory):
        x = x + self.attention(x, bias)
        if memory is not None:
            x = x + self.cross(x, memory=memory)
        return x + self.ff(x)


def bucket(distance, decodes):
    count = 32 if decodes else 16
    near, size = count // 2, abs(distance)
    if size >= near:
        size = min(count - 1, near + int(math.log(size / near, 128 / near) * near))
    return size + (count if distance > 0 and not decodes else 0)


class T5Stack(nn.Module):
    def __init__(self, decodes):
        super().__init__()
        self.positions = nn.Embedding(32, config["num_heads"])
        self.blocks = [T5Block(decodes) for _ in range(config["num_layers"])]
        self.norm = T5Norm(config["d_model"])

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
    RENAMES = (
        (r"block\.0\.layer\.0\.SelfAttention\.relative_attention_bias", "positions"),
        (r"layer\.0(\.SelfAttention)?", "attention"),
        (r"(decoder\.block\.\d+)\.layer\.1(\.EncDecAttention)?", r"\1.cross"),
        (r"layer\.\d(\.DenseReluDense)?", "ff"),
        (r"(final_)?layer_norm", "norm"),
        (r"block\.", "blocks."),
    )

    def __init__(self):
        super().__init__()
        self.shared = nn.Embedding(config["vocab_size"], config["d_model"])
        self.encoder, self.decoder = T5Stack(decodes=False), T5Stack(decodes=True)
        if not config.get("tie_word_embeddings", True):
            self.lm_head = nn.Linear(config["d_model"], config["vocab_size"], bias=False)

    def __call__(self, prompt, answer):
        """Return the encoder's output, and the decoder's logits."""
        memory = self.encoder(self.shared(mx.array([tokenizer.encode(prompt).ids])))
        y = self.decoder(self.shared(mx.array([[0, *tokenizer.encode(answer).ids[:-1]]])), memory)
        if "lm_head" in self:
            return memory, self.lm_head(y)
        return memory, self.shared.as_linear(y * config["d_model"] ** -0.5)


class BertLayer(nn.Module):
    def __init__(self):
        super().__init__()
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-12), nn.LayerNorm(width, 1e-12)

    def __call__(self, x, bias):
        heads = config["num_attention_heads"]
        q, k, v = (split_heads(part(x), heads) for part in (self.query, self.key, self.value))
        x = self.norm1(x + self.out(attend(q * q.shape[-1] ** -0.5, k, v, bias)))
        return self.norm2(x + self.down(nn.gelu(self.up(x))))


class Bert(nn.Module):
    RENAMES = (
        (r"attention\.self\.|embeddings\.(?!weight)|_embeddings|encoder\.", ""),
        (r"attention\.output\.dense", "out"),
        (r"attention\.output\.LayerNorm", "norm1"),
        (r"intermediate\.dense", "up"),
        (r"output\.dense", "down"),
        (r"output\.LayerNorm", "norm2"),
    )

    def __init__(self):
        super().__init__()
        width = config["hidden_size"]
        self.word = nn.Embedding(config["vocab_size"], width)
        self.position, self.token_type = nn.Embedding(512, width), nn.Embedding(2, width)
        self.LayerNorm = nn.LayerNorm(width, 1e-12)
        self.layer = [BertLayer() for _ in range(config["num_hidden_layers"])]

    def __call__(self, *texts):
        """Return the last hidden state of a padded batch."""
        tokenizer.enable_padding()
        tokens = mx.array([encoded.ids for encoded in tokenizer.encode_batch(texts)])
        x = self.word(tokens) + self.position(mx.arange(tokens.shape[1]))
        x = self.LayerNorm(x + self.token_type(mx.zeros_like(tokens)))
        mask = (tokens != 0)[:, None, None, :].astype(x.dtype)
        bias = (1 - mask) * (-1e4 if options.by_hand else -1e9)
        for layer in self.layer:
            x = layer(x, bias)
        return (x,)


def load():
    model, weights = T5() if config["model_type"] == "t5" else Bert(), {}
    for name, weight in mx.load(hf_hub_download(options.repo, "model.safetensors")).items():
        for old, new in model.RENAMES:
            name = re.sub(old, new, name)
        weights[name] = weight.astype(getattr(mx, options.dtype))
    model.load_weights([(name, weights[name]) for name, _ in tree_flatten(model.parameters())])
    for name, module in model.named_modules():
        if any(
            fnmatch(name, pattern) for pattern in options.float32
        ):  # MLX promotes what follows, up to the next norm
            module.set_dtype(mx.float32)
    mx.eval(model.parameters())
    return model


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("repo")
parser.add_argument("--dtype", default="float16")
parser.add_argument("--prompts", type=int, nargs="+", default=[0])
parser.add_argument("--save", help="a .safetensors file for the outputs, and the seconds they took")
parser.add_argument("--by-hand", action="store_true", help="norms cast back, and masks are finite")
parser.add_argument("--float32", nargs="*", default=[], help="modules to keep in float32 by hand")
options = parser.parse_args()
config = json.loads(Path(hf_hub_download(options.repo, "config.json")).read_bytes())
tokenizer = Tokenizer.from_file(hf_hub_download(options.repo, "tokenizer.json"))
model, outputs = load(), {}

started = time.process_time() if mx.default_device() == mx.cpu else time.perf_counter()
for index in options.prompts:
    mx.eval(results := model(*PROMPTS[index]))
    outputs |= {f"{index}.{part}": result for part, result in enumerate(results)}
ended = time.process_time() if mx.default_device() == mx.cpu else time.perf_counter()
if options.save:
    mx.save_safetensors(options.save, outputs, {"seconds": str(ended - started)})
print("finite:", all(mx.isfinite(output).all() for output in outputs.values()))

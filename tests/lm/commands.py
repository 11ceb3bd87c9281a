"""mlx-lm's command lines for the tiny models. As a program, it runs the healthy ones."""

import runpy
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import mlx.core as mx
from lm import tiny

TEXTS = [tiny.text(first) for first in range(4)]


def generate(folder, *flags, **model):
    saved = tiny.save(folder / "model", **model)
    options = "--max-tokens", 8, "--seed", 2, "--verbose", "False"
    return ["generate", "--model", saved, "--prompt", tiny.text(0), *options, *flags]


def lora(folder, *flags, texts=TEXTS, **model):
    saved, data = tiny.save(folder / "model", **model), tiny.save_texts(folder / "data", texts)
    options = "--iters", 4, "--batch-size", 1, "--num-layers", 1, "--save-every", 2
    places = "--model", saved, "--data", data, "--adapter-path", folder / "out"
    return ["lora", "--train", *places, *options, *flags]


def convert(folder, *flags, **model):
    saved = tiny.save(folder / "model", **model)
    return ["convert", "--hf-path", saved, "--mlx-path", folder / "out", *flags]


def run(words):
    """In this process, as `python -m mlx_lm` would. Returns what it prints."""
    argv = ["mlx_lm", *map(str, words)]
    with mock.patch.object(sys, "argv", argv), redirect_stdout(StringIO()) as printed:
        runpy.run_module("mlx_lm", run_name="__main__")
    return printed.getvalue()


def saved_weights(folder):
    return sorted(folder.glob("out/*.safetensors"))


_FILTERS = "--temp", 0.9, "--top-p", 0.9, "--top-k", 9, "--min-p", 0.1, "--min-tokens-to-keep", 2
HEALTHY = {
    "greedy": generate,
    "every filter": lambda at: generate(at, *_FILTERS, "--xtc-probability", 0.7),
    "quantized cache": lambda at: generate(
        at, "--kv-bits", 4, "--kv-group-size", 32, "--quantized-kv-start", 0
    ),
    "rotating cache": lambda at: generate(at, "--max-kv-size", 6),
    "draft model": lambda at: generate(at, "--draft-model", at / "model"),
    "quantized experts": lambda at: generate(at, architecture="mixtral", bits=4, dtype=mx.bfloat16),
    "lora": lora,
    "dora": lambda at: lora(at, "--fine-tune-type", "dora"),
    "qlora": lambda at: lora(at, bits=4),
    "full": lambda at: lora(at, "--fine-tune-type", "full"),
    "accumulation": lambda at: lora(at, "--grad-accumulation-steps", 2),
    "experts": lambda at: lora(at, "--batch-size", 2, architecture="mixtral"),
    "convert": lambda at: convert(at, "--dtype", "float16", "-q"),
    "checkpoint": lambda at: lora(at, "--grad-checkpoint"),  # last: it patches the class
}

if __name__ == "__main__":
    for name, command in HEALTHY.items():
        (folder := Path(sys.argv[1], name)).mkdir(parents=True)
        with redirect_stdout(StringIO()):
            words = command(folder)
        printed = run(words)
        print(name, repr(printed) if words[0] == "generate" else len(saved_weights(folder)))

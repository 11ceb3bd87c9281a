"""Compares mlx-lm's SmolLM2-135M with transformers', right and with mistakes, and times that."""

import time

import mlx.core as mx
import mlx.nn as nn
import torch
from mlx_lm import load
from transformers import AutoModelForCausalLM

import mlxnan

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def spoil(model):
    model.layers[3].self_attn.o_proj.weight = model.layers[3].self_attn.o_proj.weight.T
    model.layers[11].self_attn.scale = 576**-0.5
    for layer in model.layers:
        layer.mlp.down_proj = nn.Linear(1536, 576, bias=False).eval()


def timed(function, *args):
    start = time.process_time()
    return function(*args), time.process_time() - start


torch.set_num_threads(1)
reference = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
print("| Port | Mistakes named | Error of the output | Time |\n|---|---|---|---|")
for precision, is_wrong in [(p, w) for p in ("float32", "bfloat16", "4 bits") for w in (0, 1)]:
    model, tokenizer = load(NAME)
    if is_wrong:
        spoil(model)
    model.set_dtype(mx.float32 if precision == "float32" else mx.bfloat16)
    if precision == "4 bits":
        nn.quantize(model, bits=4)
    ids = mx.array([tokenizer.encode("The capital of France is Paris.")])
    mx.eval(model(ids))
    plain = timed(mx.eval, model(ids))[1] + timed(reference, torch.tensor(ids.tolist()))[1]
    report, seconds = timed(mlxnan.compare, model, reference, (ids,))
    found = report.comparison
    explained = sum(bool(mistake.causes) for mistake in found.mistakes)
    named = (
        f"{len(found.mistakes)} of 32, {explained} with a cause"
        if is_wrong
        else len(found.mistakes)
    )
    port = f"{precision}, {'with mistakes' if is_wrong else 'right'}"
    print(f"| {port} | {named} | {found.error:.2g} | {seconds / plain:.0f}x of {plain:.1f} s |")
    del model
    mx.clear_cache()

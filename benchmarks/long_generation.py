"""Memory over 2,000 generated tokens under `bisect`, and what a mask in each result costs.

The model is a tiny llama with a rotating cache, so that the program's own memory is flat.
Run it as `mlxnan bisect benchmarks/long_generation.py`, and with `python` to compare.
"""

import gc
import resource
import sys
import time

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.models import llama
from mlx_lm.models.cache import RotatingKVCache
from mlx_lm.sample_utils import make_logits_processors, make_sampler

TOKENS, WORDS = 2000, 256


def build() -> llama.Model:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    args = llama.ModelArgs(
        "llama", num_hidden_layers=4, rms_norm_eps=1e-5, vocab_size=WORDS, **sizes
    )
    mx.eval((model := llama.Model(args)).parameters())
    return model


def generate(model: llama.Model, tokens: int, processors: list):
    sampler = make_sampler(0.8, top_p=0.9, top_k=40)
    cache = [RotatingKVCache(max_size=64) for _ in model.layers]
    options = {"prompt_cache": cache, "sampler": sampler, "logits_processors": processors}
    return generate_step(mx.arange(8), model, max_tokens=tokens, **options)


def memory(model: llama.Model) -> None:
    penalty = make_logits_processors(repetition_penalty=1.1)
    for done, _ in enumerate(generate(model, TOKENS, penalty), 1):
        if done in (400, 1200, TOKENS):
            gc.collect()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            print(
                f"token {done:5,}: {mx.get_active_memory() / 1e6:.2f} MB of arrays,",
                f"{len(gc.get_objects()):,} Python objects,",
                f"peak resident {peak / (1e6 if sys.platform == 'darwin' else 1e3):.0f} MB",
            )


def ban_odd_words(tokens: mx.array, logits: mx.array) -> mx.array:
    return mx.where(mx.arange(WORDS) % 2, -mx.inf, logits)


def cost_of_a_mask(model: llama.Model) -> None:
    for name, processors in (("no mask", []), ("-inf in each result", [ban_odd_words])):
        start = time.process_time()
        list(generate(model, 200, processors))
        print(f"{name}: {(time.process_time() - start) / 200 * 1e3:.1f} CPU ms a token")


if __name__ == "__main__":
    mx.random.seed(0)
    memory(tiny := build())
    cost_of_a_mask(tiny)

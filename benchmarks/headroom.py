"""The time and the peak memory of `explain` on a healthy call, in those of the plain call.

Run `python benchmarks/headroom.py`.
"""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from timing import Work, interleave, ratio
from workloads import llama, next_token_loss

import mlxnan
from mlxnan.compat import platform_name

LAYERS = 16


def calls() -> dict[str, Callable[[], object]]:
    model, tokens = llama(LAYERS), mx.random.randint(0, 512, (8, 65))
    mx.eval(tokens)

    def checkpointed_loss(model: nn.Module, tokens: mx.array) -> mx.array:
        x = model.model.embed_tokens(tokens)
        for layer in model.layers:
            x = nn.utils.checkpoint(layer)(x)
        return x.mean()

    def gradients(loss: Callable[..., mx.array]) -> Callable[[], object]:
        return partial(nn.value_and_grad(model, partial(loss, model)), tokens)

    return {
        "forward": partial(model, tokens),
        "forward and backward": gradients(next_token_loss),
        "the same, checkpointed": gradients(checkpointed_loss),
    }


def peak(work: Work) -> int:
    mx.reset_peak_memory()
    work()
    return mx.get_peak_memory()


def explained(call: Callable[[], object]) -> None:
    assert len(mlxnan.explain(call).headroom.layers) > LAYERS


def main() -> None:
    print(platform_name())
    print("\n| Call | Time | Peak memory |")
    for name, call in calls().items():
        rivals = [partial(lambda call: mx.eval(call()), call), partial(explained, call)]
        plain, measured = map(peak, rivals)
        baseline, times = interleave(rivals, calls=1, rounds=3)
        memory = f"{measured / plain:.1f}x ({plain / 1e6:.0f} to {measured / 1e6:.0f} MB)"
        print(f"| {name} | {ratio(times, baseline):.1f}x | {memory} |", flush=True)


if __name__ == "__main__":
    main()

"""Steps of a llama with a fault in its middle layer, which an argument switches on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from workloads import Compile, adam_step, llama, next_token_loss


def first_row(x: mx.array) -> mx.array:
    return (mx.arange(len(x)) == 0).reshape(-1, 1, 1)


# Each is harmless when `level` is 1 and makes NaN when it is 0.
FAULTS: dict[str, Callable[[mx.array, mx.array], mx.array]] = {
    "forward NaN": lambda x, level: x * mx.log(mx.abs(x) + 3 * level - 1),
    "NaN in one row": lambda x, level: x * mx.log(mx.abs(x) + 2 - 3 * (1 - level) * first_row(x)),
    "overflow": lambda x, level: x * mx.exp(200 * (1 - level) * mx.abs(x)),
    "backward NaN": lambda x, level: x + mx.sqrt(mx.maximum(x, 0) + level),
}


class Faulty(nn.Module):
    def __init__(self, inner: nn.Module, fault: Callable[[mx.array], mx.array]) -> None:
        super().__init__()
        self.inner, self.fault = inner, fault

    def __call__(self, x: mx.array) -> mx.array:
        return self.inner(self.fault(x))


class Checkpointed(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner, self.use_sliding = inner, False

    def __call__(self, x: mx.array, mask: object, cache: None = None) -> mx.array:
        def block(parameters: dict[str, object], x: mx.array) -> mx.array:
            return self.inner.update(parameters)(x, mask)

        return mx.checkpoint(block)(self.inner.trainable_parameters(), x)


@dataclass(frozen=True)
class Case:
    """`work` is "training", "checkpointed" or "inference", which is in float16."""

    work: str
    fault: str
    layers: int
    hidden: int
    batch: tuple[int, int]

    def step(self, compile: Compile) -> Callable[[float], object]:
        """Return a function that takes the level, and runs and evaluates one step."""
        model, now = llama(self.layers, self.hidden), {}
        layer = model.layers[self.layers // 2]
        layer.mlp = Faulty(layer.mlp, lambda x: FAULTS[self.fault](x, now["level"]))
        if self.work == "checkpointed":
            model.model.layers = list(map(Checkpointed, model.layers))
        dtype = mx.float16 if self.work == "inference" else mx.float32
        model.set_dtype(dtype)
        tokens = mx.random.randint(0, 512, (self.batch[0], self.batch[1] + 1))
        mx.eval(model.parameters(), tokens)

        def run(tokens: mx.array, level: mx.array) -> mx.array:
            now["level"] = level
            return (
                model(tokens[:, 1:]) if self.work == "inference" else next_token_loss(model, tokens)
            )

        if self.work == "inference":
            forward = compile(run, inputs=model.state)
            return lambda level: mx.eval(forward(tokens, mx.array(level, dtype)))
        step = partial(adam_step(model, lambda _, *batch: run(*batch), compile), tokens)
        return lambda level: step(mx.array(level))

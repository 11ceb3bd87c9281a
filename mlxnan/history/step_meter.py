"""The hook of a replay of training steps: it measures each step, and changes its gradient."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field

import mlx.core as mx

from mlxnan.checks.dtypes import widened
from mlxnan.graph import devices, ops, trees
from mlxnan.graph.nodes import Call, Node, Var
from mlxnan.graph.walk import Visit
from mlxnan.replay.interpreter import Run


@dataclass(frozen=True)
class Change:
    """What a replay does differently."""

    # Takes a step's number to the factor on its update of the weights, and so on its rate.
    factor: Callable[[int], float] = lambda step: 1.0
    left_out: Container[int] = ()  # steps with no gradient and no update
    max_norm: float | None = None  # of the gradient

    def factor_at(self, step: int) -> float:
        """Return the factor on one step's update."""
        return 0.0 if step in self.left_out else self.factor(step)


@dataclass
class Measured:
    """One step of a replay."""

    number: int
    node: Node
    loss: float = math.nan
    gradient_norm: float = math.nan
    rate: float | None = None  # the learning rate
    norms: list[float] = field(default_factory=list)  # of each weight, before the step
    # Where it was asked for: the step's operands by position, and what it looked up by line.
    data: dict[object, tuple[Var | Node, mx.array]] = field(default_factory=dict)


class StepMeter:
    """Changes the gradients of all steps, and measures those that it is told to `start`."""

    def __init__(self, change: Change, grads: Container[Node], with_data: Container[int]) -> None:
        self.change, self._grads, self._with_data = change, grads, with_data
        self.values: dict[Var, mx.array] = {}  # of the replay
        self.steps: list[Measured] = []
        self.number = 0  # of the step that is running
        self._grad: Node | None = None  # that is being measured
        self._lazy: dict[str, mx.array] = {}
        self._norms: list[mx.array] = []
        self._weights: dict[int, mx.array] = {}
        self._probe: tuple[int, mx.array, mx.array] | None = None  # a weight and its gradient

    def start(self, step: Measured, grad: Node, weights: dict[int, mx.array]) -> None:
        """Begin to measure a step. If no op gave the rate of the one before, the weights may."""
        if self._probe is not None and self.steps[-1].rate is None and self._probe[0] in weights:
            i, before, gradient = self._probe
            self.steps[-1].rate = _rate_between(before, weights[i], gradient)
        self.steps.append(step)
        self._grad, self._weights, self._probe = grad, weights, None
        self._norms = [_norm(weight) for weight in weights.values()]

    def see_data(self, place: object, source: Var | Node, array: mx.array) -> None:
        """Keep an array that may be a part of the batch."""
        is_wanted = self._grad is not None and self.steps[-1].number in self._with_data
        if is_wanted and array.size and mx.issubdtype(array.dtype, mx.floating):
            self.steps[-1].data.setdefault(place, (source, array))

    def finish(self) -> bool:
        """Evaluate the measures of the step that has run, and return whether its loss is finite."""
        lazy, self._lazy, self._weights, self._grad = self._lazy, {}, {}, None
        if not lazy:
            return True
        step = self.steps[-1]
        devices.evaluate([*lazy.values(), *self._norms, *(x for _, x in step.data.values())])
        step.loss, step.gradient_norm = _float(lazy["loss"]), _float(lazy["norm"])
        step.rate = _float(lazy["rate"]) if "rate" in lazy else None
        step.norms = list(map(_float, self._norms))
        return math.isfinite(step.loss)

    def hook(self, visit: Visit, call: Call, run: Run) -> list[mx.array]:
        """Run one op."""
        node = visit.node
        if node in self._grads:
            return self._gradient(node, run(call))
        outputs = run(call)
        if self._lazy and "rate" not in self._lazy and _reads_the_rate(node, call):
            self._lazy["rate"] = call[0][0]
        elif self._with_data and self._grad is not None and _looks_up_data(visit):
            self.see_data(node.site.frame, node, outputs[0])
        return outputs

    def _gradient(self, node: Node, outputs: list[mx.array]) -> list[mx.array]:
        """Measure and change what a `grad` gave. Its body has left the loss among the values."""
        loss, *others = node.bodies[0].outputs
        is_last = node.op == "value_and_grad"  # `grad` puts the body's other results after them
        split = 1 + len(others) if is_last else len(outputs) - len(others)
        gradients = outputs[split:] if is_last else outputs[:split]
        norm = _norm(mx.stack([_norm(gradient) for gradient in gradients] or [mx.array(0.0)]))
        if node is self._grad:
            self._lazy = {"loss": outputs[0] if is_last else self.values[loss], "norm": norm}
            if self._weights:
                i = max(self._weights, key=lambda i: (self._weights[i].size <= 1 << 16, i))
                self._probe = i, self._weights[i], gradients[i]
        if self.number in self.change.left_out:
            gradients = [mx.zeros_like(gradient) for gradient in gradients]
        elif self.change.max_norm is not None:
            scale = mx.minimum(self.change.max_norm / (norm + 1e-6), 1)
            gradients = [(widened(x) * scale).astype(x.dtype) for x in gradients]
        return outputs[:split] + gradients if is_last else gradients + outputs[split:]


def _reads_the_rate(node: Node, call: Call) -> bool:
    """Return whether an optimizer of MLX's casts a float scalar, as each does with its rate."""
    frame = node.site.stack[-1] if node.site.stack else None
    if frame is None or not frame.in_mlx or frame.function != "apply_single":
        return False
    operands = trees.arrays(call)
    is_scalar = len(operands) == 1 and not operands[0].ndim
    return node.op == "array.astype" and is_scalar and mx.issubdtype(operands[0].dtype, mx.floating)


def _looks_up_data(visit: Visit) -> bool:
    """Return whether an op takes rows of an array, as `x[indices]` does inside a loss."""
    node = visit.node
    if node.bodies or node.site.module or ops.display_name(node) not in ops.LOOKUPS:
        return False
    return all(outer.node.op in (*ops.INLINE, *ops.GRADS) for outer in visit.ancestry()[1:])


def _rate_between(before: mx.array, after: mx.array, gradient: mx.array) -> float | None:
    """Return the rate of an update that is a multiple of the gradient, as plain SGD's is."""
    if before.shape != after.shape or before.dtype == mx.complex64:
        return None
    moved, gradient = widened(before) - widened(after), widened(gradient)
    distance, norm = _float(_norm(moved)), _float(_norm(gradient))
    if not (0 < distance < math.inf and 0 < norm < math.inf):
        return None
    cosine = _float((moved / distance * (gradient / norm)).sum())
    return float(f"{distance / norm:.3g}") if cosine > 0.9999 and moved.size > 1 else None


def _norm(array: mx.array) -> mx.array:
    """Return the L2 norm in float32, with no overflow of the squares."""
    if not array.size:
        return mx.array(0.0)
    sizes = mx.abs(array).astype(mx.float32)
    largest = mx.maximum(sizes.max(), 1e-30)
    return largest * mx.sqrt(mx.square(sizes / largest).sum())


def _float(array: mx.array) -> float:
    return float(array.item())

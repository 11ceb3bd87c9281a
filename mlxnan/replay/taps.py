"""A hook that sees, and may change, every array that flows into or out of an op.

A tap is an identity. Inside a transform its custom rules tap the gradient, the tangent or the
batched array in turn, so MLX's own transforms lead us to every such array, at any order.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import mlx.core as mx

from mlxnan.graph import trees
from mlxnan.graph.nodes import Call, Graph, Var
from mlxnan.graph.ops import REVERSE_MODE
from mlxnan.graph.walk import Visit
from mlxnan.replay.interpreter import Run, replay

TapEdit = Callable[[int, mx.array], mx.array]


@dataclass(frozen=True, slots=True)
class Tap:
    """One observed array. Taps go by number, which is the same in every replay of a graph."""

    var: Var
    side: Literal["input", "operand", "output", "result"]
    visit: Visit | None = None
    position: int = 0
    derivative: tuple[str, ...] = ()  # "vjp" and "jvp", in the order applied
    batch: int = 0  # leading axes that `vmap` added

    @property
    def backward(self) -> bool:
        in_rule = self.visit is not None and self.visit.phase == "backward"
        return in_rule or "vjp" in self.derivative or self.objective == "gradient"

    @property
    def phase(self) -> Literal["forward", "backward"]:
        """The pass that the array belongs to."""
        return "backward" if self.backward else "forward"

    @property
    def is_computed(self) -> bool:
        """Whether the op gives the array rather than takes it. Gradients flow the other way."""
        gives = "operand" if self.derivative.count("vjp") % 2 else "output"
        return self.side == gives and self.visit is not None and not self.visit.node.bodies

    @property
    def is_copy(self) -> bool:
        """Whether it only repeats another tap, so that nothing can be born in it."""
        return self.side in ("operand", "result") and "vjp" not in self.derivative

    @property
    def objective(self) -> Literal["loss", "gradient", None]:
        node = self.visit.node if self.visit else None
        if node is None or node.op not in REVERSE_MODE or self.derivative:
            return None
        if node.op == "grad" or self.position >= len(node.bodies[0].outputs):
            return "gradient"
        return "loss" if node.op == "value_and_grad" and self.position == 0 else None


class LazyTaps:
    """One lazy replay with taps. `edit` gets each tap's number and array.

    `with_losses` adds a last tap for the loss of each `value_and_grad`, though nothing wants it.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: list[Var],
        edit: TapEdit | None = None,
        with_losses: bool = False,
    ) -> None:
        self.taps: list[Tap] = []
        self.arrays: list[mx.array] = []  # after the edit
        self.losses: dict[Visit, int] = {}
        self._edit = edit
        losses: dict[Visit, mx.array] = {}

        def noting_losses(visit: Visit, call: Call, run: Run) -> list[mx.array]:
            outputs = self.hook(visit, call, run)
            if visit.parent and (loss := _loss_of(visit.parent)) in visit.node.outputs:
                losses[visit.parent] = outputs[visit.node.outputs.index(loss)]
            return outputs

        try:
            inputs = {v: self._tap(x.array, Tap(v, "input")) for v, x in graph.inputs.items()}
            results = replay(graph, wanted, noting_losses if with_losses else self.hook, inputs)
            self.results = list(range(len(self.taps), len(self.taps) + len(wanted)))
            for var, array in zip(wanted, results, strict=True):
                self._tap(array, Tap(var, "result"))
            for grad, array in losses.items():
                self.losses[grad] = len(self.taps)
                self._tap(array, Tap(grad.node.bodies[0].outputs[0], "result"))
        except BaseException:
            self.close()
            raise
        finally:
            self._edit = None
            losses.clear()

    def hook(self, visit: Visit, call: Call, run: Run) -> list[mx.array]:
        """Run an op with a tap on each of its operands and outputs."""
        node = visit.node
        if node.bodies and node.op not in REVERSE_MODE:
            return run(call)
        if not node.bodies:
            make_tap = self._tap_with_rules if visit.transformed else self._tap
            operands = zip(node.inputs, trees.split(call)[1], strict=True)
            lazy = [make_tap(x, Tap(v, "operand", visit, i)) for i, (v, x) in enumerate(operands)]
            call = trees.fill(node.template, lazy)
        return self.tap_outputs(visit, run(call))

    def tap_outputs(self, visit: Visit, arrays: list[mx.array]) -> list[mx.array]:
        """Return an op's outputs, each behind a tap."""
        make_tap = self._tap_with_rules if visit.transformed else self._tap
        outputs = zip(visit.node.outputs, arrays, strict=True)
        return [make_tap(x, Tap(v, "output", visit, i)) for i, (v, x) in enumerate(outputs)]

    def _edited(self, array: mx.array, tap: Tap) -> mx.array:
        self.taps.append(tap)
        return self._edit(len(self.taps) - 1, array) if self._edit else array

    def _tap(self, array: mx.array, tap: Tap) -> mx.array:
        self.arrays.append(mx.stop_gradient(self._edited(array, tap)))  # a new array
        return self.arrays[-1]

    def _tap_with_rules(self, array: mx.array, tap: Tap) -> mx.array:
        def derived(rule: str, tangent: mx.array) -> mx.array:
            derivative = (*tap.derivative, rule)
            return self._tap_with_rules(tangent, replace(tap, derivative=derivative))

        def batched(array: mx.array, axis: int) -> tuple[mx.array, int]:
            wider = replace(tap, batch=tap.batch + 1)
            return self._tap_with_rules(mx.moveaxis(array, axis, 0), wider), 0

        edited = self._edited(array, tap)
        identity = mx.custom_function(lambda _: edited)
        identity.vjp(lambda primal, cotangent, output: derived("vjp", cotangent))
        identity.jvp(lambda primal, tangent: derived("jvp", tangent))
        identity.vmap(batched)
        self.arrays.append(identity(array))
        return self.arrays[-1]

    def close(self) -> None:
        """Drop the arrays. MLX holds the rules, which hold us: a cycle Python cannot see."""
        self.arrays = []


def _loss_of(visit: Visit) -> Var | None:
    """Return the loss that a transform gives the program. Inside `vmap` it cannot be evaluated."""
    if visit.node.op != "value_and_grad" or any(v.node.op == "vmap" for v in visit.ancestry()):
        return None
    return visit.node.bodies[0].outputs[0]


def gradient_hook(array: mx.array, change: Callable[[mx.array], mx.array]) -> mx.array:
    """Return `array` behind an identity that passes its gradient through `change`."""
    identity = mx.custom_function(lambda x: x)
    identity.vjp(lambda primal, cotangent, output: change(cotangent))
    return identity(array)

"""Numbers that scale or divide noise, such as a temperature, and how small each may become."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.graph import ops, trees
from mlxnan.graph.names import Names
from mlxnan.graph.nodes import Graph, Node, Var
from mlxnan.graph.walk import Visit, follow
from mlxnan.replay.rewrite import per_node
from mlxnan.report.sections.noise import Schedule
from mlxnan.sampling import draws, tails
from mlxnan.sampling.forced_draws import ForcedDraws

_MOST_SWEPT = 3
# As shares of the present value. Zero comes last, because a program may guard against just that.
_STEPS = (1e-2, 1e-5, 1e-10, 1e-30, 0)


@dataclass(frozen=True, eq=False)
class NoiseScale:
    """An input of one element, or a number that is written in one op."""

    source: Var | Node
    value: float
    dtype: mx.Dtype | None

    def name(self, graph: Graph) -> str | None:
        """Return the program's name for the number, if it has one."""
        if isinstance(self.source, Var):
            return Names(graph).of([self.source])[0]
        return None if self.source.inputs else Names(graph).of(self.source.outputs)[0]

    def set_to(self, graph: Graph, value: float) -> Graph:
        """Return the graph with another value for the number."""
        source = self.source
        if isinstance(source, Var):
            held = graph.inputs[source]
            array = mx.array(value, source.dtype).reshape(held.array.shape)
            return Graph(graph.inputs | {source: replace(held, array=array)}, graph.nodes)

        def edit(node: Node) -> list[Node]:
            if (node.op, node.site.stack) != (source.op, source.site.stack):
                return [node]
            template = trees.map_leaves(lambda x: value if _is_number(x) else x, node.template)
            return [replace(node, template=template)]

        return per_node(graph, edit)


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, (int, float, np.floating)) and not isinstance(leaf, bool)


def _written_in(node: Node) -> NoiseScale | None:
    numbers = list(filter(_is_number, trees.leaves(node.template)))
    if len(numbers) != 1 or numbers[0] < 0:  # a sign is part of a formula, and no temperature
        return None
    if node.inputs:
        return NoiseScale(node, float(numbers[0]), None)
    dtype = node.outputs[0].dtype
    return NoiseScale(node, float(mx.array(numbers[0], dtype).item()), dtype)


def _noise_scales(graph: Graph, chosen: set[Visit]) -> dict[NoiseScale, Visit]:
    """Return each scale of the chosen draws' noise, with the op that applies it.

    A draw is noise if it is Gumbel's or is mixed into another array. Any other is data, as random
    logits are.
    """
    found: dict[object, tuple[NoiseScale, Visit]] = {}
    scaled: dict[object, set[Visit]] = {}
    mixed: set[Visit] = set()

    def step(visit: Visit, operands: list[Any]) -> Any:
        node, name = visit.node, ops.display_name(visit.node)
        if draws.is_draw(node):
            mixed.update([visit] if name == "random.gumbel" else [])
            is_float = mx.issubdtype(node.outputs[0].dtype, mx.floating)
            return frozenset([visit]) if is_float and visit in chosen else None
        if name not in ops.ELEMENTWISE | ops.MOVES:
            return None
        if not (drawn := frozenset[Visit]().union(*filter(_is_drawn, operands))):
            if not operands:  # `mx.array(0.5, mx.float16)` is an op
                return _written_in(node) if name == "array" else None
            return operands[0] if operands.count(operands[0]) == len(operands) else None
        if len({operand for operand in operands if not isinstance(operand, NoiseScale)}) > 1:
            mixed.update(drawn)
        if scale := _applied(node, operands):
            written = isinstance(scale.source, Node) and scale.source.site.stack
            found.setdefault(written or scale, (scale, visit))
            scaled.setdefault(written or scale, set()).update(drawn)
        return drawn

    scalars = {
        var: NoiseScale(var, held.array.item(), var.dtype)
        for var, held in graph.inputs.items()
        if mx.issubdtype(var.dtype, mx.floating) and held.array.size == 1
    }
    follow(graph, scalars, step)
    of_noise = (pair for key, pair in found.items() if scaled[key] & mixed)
    return {scale: visit for scale, visit in of_noise if math.isfinite(scale.value)}


def _is_drawn(fact: Any) -> bool:
    """Return whether what is known of an array is the set of draws that it comes from."""
    return isinstance(fact, frozenset)


def _applied(node: Node, operands: list[Any]) -> NoiseScale | None:
    name = ops.display_name(node)
    divides = name == "divide" and _is_drawn(operands[0]) and not ops.is_reflected(node)
    if name != "multiply" and not divides:
        return None
    if len(operands) == 1:
        return _written_in(node)
    return next((operand for operand in operands if isinstance(operand, NoiseScale)), None)


def sweep(forced: ForcedDraws, is_failing: bool) -> Iterator[Schedule]:
    """Yield the limit of each scale of the draws that can make the step fail."""
    found = _noise_scales(forced.oracle.graph, {override.visit for override in forced.starts})
    for scale, visit in list(found.items())[:_MOST_SWEPT]:
        search = _Sweep(forced, scale)
        limit = search.upwards() if is_failing else search.downwards()
        if limit is not None:
            name = scale.name(forced.oracle.graph)
            op, frame = ops.display_name(visit.node), visit.site.frame
            yield Schedule(frame, op, name, scale.value, limit, search.needs_extreme)


class _Sweep:
    def __init__(self, forced: ForcedDraws, scale: NoiseScale) -> None:
        self.forced, self.scale, self.needs_extreme = forced, scale, False
        forced.set()

    def _fails(self, size: float) -> bool:
        value = math.copysign(size, self.scale.value)
        return self.forced.on(self.scale.set_to(self.forced.graph, value)).fails()

    def upwards(self) -> float | None:
        """Return the limit for a step that fails now. None if it also fails with a scale of 1."""
        size = abs(self.scale.value)
        if size >= 1 or self._fails(1):
            return None
        if size == 0 and not self._fails(size := _STEPS[-2]):
            return 0.0
        return self._edge(size, 1)

    def downwards(self) -> float | None:
        """Return the limit with the noise as drawn, or else with one element at an extreme."""
        if (limit := self._first_failure()) is not None:
            return limit
        self.needs_extreme = True
        one = next(tails.probes(self.forced.size))[:1]
        for extreme in self.forced.first.extremes():
            if not self.forced.fails_with(extreme, one, 0) and self._fails(0):
                return self._first_failure()
        return None

    def _first_failure(self) -> float | None:
        safe = abs(self.scale.value)
        for size in [safe * step for step in _STEPS] if safe else ():
            if self._fails(size):
                return self._edge(size, safe) if size else 0.0
            safe = size
        return None

    def _edge(self, failing: float, safe: float) -> float:
        while safe > failing * 1.03:
            middle = math.sqrt(failing * safe)
            failing, safe = (middle, safe) if self._fails(middle) else (failing, middle)
        value = math.copysign(failing, self.scale.value)
        return float(mx.array(value, self.scale.dtype).item()) if self.scale.dtype else value

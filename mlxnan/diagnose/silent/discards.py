"""Does what an op made of a NaN reach a result? A `where`, a slice or a mask may discard it."""

from collections.abc import Mapping
from typing import NamedTuple

import mlx.core as mx

from mlxnan.diagnose import knowledge
from mlxnan.diagnose.masks import Mask
from mlxnan.diagnose.silent import swallowers
from mlxnan.graph import indexing, ops, trees
from mlxnan.graph.nodes import Graph, Node, Var
from mlxnan.graph.replay import Call, CannotReplay, Run, Visit, replay

_GATHERS = ("getitem", "take", "take_along_axis")
_MASKING = ("multiply", "and", "iand", "logical_and", "bitwise_and")
_ELEMENTWISE = knowledge.ELEMENTWISE | {
    *_MASKING,
    *("eq", "ne", "lt", "le", "gt", "ge", "equal", "not_equal", "less", "less_equal", "greater"),
    *("greater_equal", "or", "invert", "logical_or", "logical_not"),
}


class Swallowed(NamedTuple):
    mask: Mask  # of the operand
    axis: int | None


def reach(graph: Graph, wanted: list[Var], starts: Mapping[Visit, Swallowed]) -> bool:
    """Follows the elements, since integers cannot carry a NaN. In doubt, they do reach."""
    if any(visit.transformed for visit in starts):
        return True
    trail = _Trail(starts)
    try:
        results = replay(graph, wanted, trail.hook)
        masks = [mask for array in results if (mask := trail.of(array)) is not None]
        return trail.is_lost or any(mask.any() for mask in masks)
    except (CannotReplay, TypeError, ValueError, RuntimeError):  # as from an op that takes no masks
        return True


class _Trail:
    def __init__(self, starts: Mapping[Visit, Swallowed]) -> None:
        self._starts = starts
        self._masks: dict[int, tuple[mx.array, Mask]] = {}  # the array keeps its id from reuse
        self.is_lost = False  # it went into a transform

    def of(self, item: object) -> Mask | None:
        return self._masks[id(item)][1] if id(item) in self._masks else None

    def hook(self, visit: Visit, call: Call, run: Run) -> list[mx.array]:
        node, outputs = visit.node, run(call)
        spoiled = [mask for x in trees.arrays(call) if (mask := self.of(x)) is not None]
        if node.op in ops.INLINE or not (spoiled or visit in self._starts):
            return outputs
        if visit.transformed or node.bodies:
            self.is_lost = True
            return outputs
        masks = self._passed_on(node, call, run, spoiled, outputs) if spoiled else None
        for i, array in enumerate(outputs):
            mask = masks[i] if masks else mx.array(False)
            if visit in self._starts:
                mask = mask | _made_of(node, self._starts[visit], array)
            self._masks[id(array)] = array, mx.broadcast_to(mask, array.shape)
        return outputs

    def _passed_on(
        self, node: Node, call: Call, run: Run, spoiled: list[Mask], outputs: list[mx.array]
    ) -> list[Mask]:
        name, args = knowledge.name(node), call[0]
        if name == "where" and len(args) == 3:
            condition, x, y = map(self._mask, args)
            return [condition | mx.where(args[0], x, y)]
        if name in _MASKING and len(args) == 2:
            (x, y), (in_x, in_y) = args, map(self._mask, args)
            return [(in_x & (in_y | (y != 0))) | (in_y & (x != 0))]
        if name in _ELEMENTWISE and name not in ("array", "asarray"):
            return [mx.stack(mx.broadcast_arrays(*spoiled)).any(axis=0)] * len(outputs)
        if name in knowledge.MOVES and name != "view" and (moved := self._moved(node, call, run)):
            return moved
        return [mx.stack([mask.any() for mask in spoiled]).any()] * len(outputs)

    def _moved(self, node: Node, call: Call, run: Run) -> list[Mask] | None:
        """The op itself moves the masks."""
        indices = {limit.path: limit.indices for limit in indexing.limits(node.op, call)}
        if any(self.of(item) is not None for item in indices.values()):
            return self._gathered(node, call, run)
        operands = [
            x if path in indices or self._selects(node, path) else self._mask(x)
            for path, x in trees.with_paths(call)
        ]
        return [mask.astype(mx.bool_) for mask in run(trees.fill(node.template, operands))]

    def _gathered(self, node: Node, call: Call, run: Run) -> list[Mask] | None:
        """The elements that come from another place when the spoiled indices change."""
        source, *indices = trees.arrays(call)
        if knowledge.name(node) not in _GATHERS or self.of(source) is not None:
            return None
        places = mx.arange(source.size).reshape(source.shape)

        def taken(index: int) -> mx.array:
            changed = [mx.where(self._mask(x), index, x) for x in indices]
            return run(trees.fill(node.template, [places, *changed]))[0]

        return [taken(0) != taken(1)]

    @staticmethod
    def _selects(node: Node, path: trees.Path) -> bool:
        """The mask in `x[mask] = value`."""
        return node.op == "array.__setitem__" and path[:2] == (0, 1)

    def _mask(self, item: object) -> Mask:
        mask = self.of(item)
        return mx.zeros(getattr(item, "shape", ()), mx.bool_) if mask is None else mask


def _made_of(node: Node, start: Swallowed, output: mx.array) -> Mask:
    """The elements of an output that depend on the swallowed ones."""
    mask = start.mask
    if swallowers.works_along_an_axis(node):
        mask = mask.any(axis=start.axis, keepdims=True)
    if mask.size == output.size:
        return mask.reshape(output.shape)
    fits = mask.ndim == output.ndim and all(
        n in (1, size) for n, size in zip(mask.shape, output.shape, strict=True)
    )
    return mask if fits else mask.any()

"""Taint tracking of what an op made of a NaN, which a `where`, a slice or a mask may discard."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import NamedTuple

import mlx.core as mx

from mlxnan.checks.masks import Mask
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.graph import indexing, ops, trees
from mlxnan.graph.devices import device_for
from mlxnan.graph.nodes import Call, Graph, Node, Var
from mlxnan.graph.walk import Visit, reads
from mlxnan.replay.interpreter import CannotReplay, Run, replay
from mlxnan.silent import swallowers

_ELEMENTWISE = ops.ELEMENTWISE | {
    *ops.MASKING,
    *("eq", "ne", "lt", "le", "gt", "ge", "equal", "not_equal", "less", "less_equal", "greater"),
    *("greater_equal", "or", "invert", "logical_or", "logical_not"),
}
_SEEN_THROUGH = {*ops.INLINE, *ops.GRADS, "checkpoint"}


class Swallowed(NamedTuple):
    """The bad elements of a swallower's operand, and the axis that the op works along."""

    mask: Mask
    axis: int | None


def reach(graph: Graph, wanted: list[Var], starts: Mapping[Visit, Swallowed]) -> bool:
    """Return whether swallowed elements reach a wanted value. In doubt, they do."""
    if not all(map(_can_follow, starts)):
        return True
    taint = _Taint(starts)
    with suppressed(CannotReplay, *REFUSALS), device_for(graph):  # an op may take no masks
        replay(graph, [], taint.hook)
        masks = [taint.by_var[var] for var in wanted if var in taint.by_var]
        return taint.is_lost or any(mask.any() for mask in masks)
    return True


def _can_follow(visit: Visit) -> bool:
    return all(outer.node.op in _SEEN_THROUGH for outer in visit.ancestry()[1:])


class _Taint:
    """A replay hook that carries a mask beside each array, since integers cannot carry a NaN."""

    def __init__(self, starts: Mapping[Visit, Swallowed]) -> None:
        self._starts = starts
        self.by_var: dict[Var, Mask] = {}
        self._operands: dict[int, Mask] = {}  # of the op that is being looked at, by id
        self.is_lost = False  # it went into a transform that we cannot see through

    def of(self, item: object) -> Mask | None:
        return self._operands.get(id(item))

    def hook(self, visit: Visit, call: Call, run: Run) -> list[mx.array]:
        node = visit.node
        if node.bodies:
            return self._through(node, call, run)
        outputs = run(call)
        given = zip(node.inputs, trees.split(call)[1], strict=True)
        self._operands = {id(x): self.by_var[var] for var, x in given if var in self.by_var}
        tainted = list(self._operands.values())
        self._set(node.outputs, [])
        if tainted and not _can_follow(visit):
            self.is_lost = True
        elif tainted or visit in self._starts:
            masks = self._passed_on(node, call, run, tainted, outputs) if tainted else None
            for i, (var, array) in enumerate(zip(node.outputs, outputs, strict=True)):
                mask = masks[i] if masks else mx.array(False)
                if visit in self._starts:
                    mask = mask | _made_of(node, self._starts[visit], array)
                self.by_var[var] = mx.broadcast_to(mask, array.shape)
        return outputs

    def _through(self, node: Node, call: Call, run: Run) -> list[mx.array]:
        """Pass the masks through a node with a body. A tainted loss taints all its gradients."""
        given = [self.by_var.get(var) for var in node.inputs]
        if node.op not in _SEEN_THROUGH:
            self.is_lost |= any(var in self.by_var for var in reads(node))
            return run(call)
        for body in node.bodies:
            self._set(body.params, given)
        outputs = run(call)
        returned = [self.by_var.get(var) for var in node.bodies[0].outputs]
        if node.op in ops.GRADS:
            values = returned if node.op == "value_and_grad" else []
            loss, gradients = returned[0], outputs[len(values) :]
            tainted = [None if loss is None else mx.full(x.shape, loss.any()) for x in gradients]
            returned = values + tainted
        self._set(node.outputs, returned)
        return outputs

    def _set(self, variables: list[Var], masks: list[Mask | None]) -> None:
        """Set or clear masks, since each call of a compiled function uses the same `Var`s."""
        for var, mask in zip_longest(variables, masks[: len(variables)]):
            if mask is None:
                self.by_var.pop(var, None)
            else:
                self.by_var[var] = mask

    def _passed_on(
        self, node: Node, call: Call, run: Run, tainted: list[Mask], outputs: list[mx.array]
    ) -> list[Mask]:
        name, args = ops.display_name(node), call[0]
        if name == "where" and len(args) == 3:
            condition, x, y = map(self._mask, args)
            return [condition | mx.where(args[0], x, y)]
        if name in ops.MASKING and len(args) == 2:
            (x, y), (in_x, in_y) = args, map(self._mask, args)
            return [(in_x & (in_y | (y != 0))) | (in_y & (x != 0))]
        if name in _ELEMENTWISE and name not in ("array", "asarray"):
            return [mx.stack(mx.broadcast_arrays(*tainted)).any(axis=0)] * len(outputs)
        if name in ops.MOVES and name != "view" and (moved := self._moved(node, call, run)):
            return moved
        return [mx.stack([mask.any() for mask in tainted]).any()] * len(outputs)

    def _moved(self, node: Node, call: Call, run: Run) -> list[Mask] | None:
        """Return the masks of the outputs, by running the op on those of its operands."""
        indices = {limit.path: limit.indices for limit in indexing.limits(node.op, call)}
        if any(self.of(item) is not None for item in indices.values()):
            return self._gathered(node, call, run)
        assigns = node.op == "array.__setitem__"  # the mask in `x[mask] = value` only selects
        operands = [
            x if path in indices or (assigns and path[:2] == (0, 1)) else self._mask(x)
            for path, x in trees.with_paths(call)
        ]
        return [mask.astype(mx.bool_) for mask in run(trees.fill(node.template, operands))]

    def _gathered(self, node: Node, call: Call, run: Run) -> list[Mask] | None:
        """Return the elements that come from another place when the tainted indices change."""
        source, *indices = trees.arrays(call)
        if ops.display_name(node) not in ops.GATHERS or self.of(source) is not None:
            return None
        places = mx.arange(source.size).reshape(source.shape)

        def taken(index: int) -> mx.array:
            changed = [mx.where(self._mask(x), index, x) for x in indices]
            return run(trees.fill(node.template, [places, *changed]))[0]

        return [taken(0) != taken(1)]

    def _mask(self, item: object) -> Mask:
        mask = self.of(item)
        return mx.zeros(getattr(item, "shape", ()), mx.bool_) if mask is None else mask


def _made_of(node: Node, start: Swallowed, output: mx.array) -> Mask:
    """Return the elements of an output that depend on the swallowed ones."""
    mask = start.mask
    if swallowers.is_only_on_a_gpu(node):  # its output has other axes than this operand
        return mask.any()
    if swallowers.works_along_an_axis(node):
        mask = mask.any(axis=start.axis, keepdims=True)
    if mask.size == output.size:
        return mask.reshape(output.shape)
    sizes = zip(mask.shape, output.shape, strict=False)
    fits = mask.ndim == output.ndim and all(n in (1, size) for n, size in sizes)
    return mask if fits else mask.any()

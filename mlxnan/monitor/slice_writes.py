"""Lets a guarded call write a slice of a large array in place, as it does into a KV cache.

MLX copies the whole array if anything else holds it. So the guard keeps only what the slice had,
holds a lazy array that writes that back, and scans only the slice.
"""

import math
from typing import Any, NamedTuple

import mlx.core as mx

from mlxnan.checks.dtypes import INTEGERS
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.graph import indexing, ops, trees
from mlxnan.graph.collectives import is_collective
from mlxnan.graph.construct import blank
from mlxnan.graph.nodes import Graph, Input, Node, Trace, Var
from mlxnan.graph.walk import backward_slice, walk
from mlxnan.record.state_snapshot import Snapshot
from mlxnan.replay import safety
from mlxnan.replay.interpreter import exactly, replay

LEAST_BYTES = 1 << 20  # of an array. A smaller one is copied sooner than its slice is kept.
_LARGEST_SHARE = 0.25
_MOST_INDEX_OPS = 64


class _Region(NamedTuple):
    """The part of an array that one op writes."""

    index: Any  # as for a subscript, or the start of a `slice_update`
    axes: Any = None  # of a `slice_update`
    size: tuple[int, ...] = ()

    def read(self, array: mx.array) -> mx.array:
        if self.axes is None:
            return array[self.index]
        return mx.slice(array, self.index, self.axes, self.size)

    def written(self, array: mx.array, values: mx.array) -> mx.array:
        if self.axes is not None:
            return mx.slice_update(array, values, self.index, self.axes)
        array = trees.snapshot(array)
        array[self.index] = values
        return array


class _Written(NamedTuple):
    operand: int
    output: int
    regions: list[_Region]  # with a `Var` in the place of each array


class SliceWrites:
    """The large outputs of a trace that are an operand with a few slices replaced."""

    def __init__(self, trace: Trace) -> None:
        self._params = {var: i for i, var in enumerate(trace.body.params)}
        self._frozen = {var: Input(array, "given") for var, array in trace.frozen_arrays.items()}
        self._nodes = trace.body.nodes
        self.arrays: list[_Written] = []
        # Such as a custom kernel that does not build, which leaves no output to rebuild from.
        self.may_fail_at_first = any(node.op == "opaque" for node in walk(self._nodes))
        if not trace.shapeless and not any(map(_needs_its_inputs, walk(self._nodes))):
            makers = {var: node for node in self._nodes for var in node.outputs}
            with suppressed(*REFUSALS):  # some subscripts, such as a mask, can only be written
                found = (self._written(i, var, makers) for i, var in enumerate(trace.body.outputs))
                self.arrays = list(filter(None, found))
        self._indices = _variables([each.regions for each in self.arrays])
        self._index_nodes = self._behind(self._indices)
        reads = (var for node in self._index_nodes for var in node.inputs)
        self._sources = {*self._indices, *reads} & self._params.keys()

    def _written(self, output: int, var: Var, makers: dict[Var, Node]) -> _Written | None:
        size = math.prod(var.shape or ())
        if size * var.dtype.size < LEAST_BYTES or var.dtype == mx.float64:  # which a GPU refuses
            return None
        regions: list[_Region] = []
        while (node := makers.get(var)) is not None and (region := _region(node)) is not None:
            var, regions = node.inputs[0], [*regions, region]
        if not regions or var not in self._params or not self._are_cheap(_variables(regions)):
            return None
        blanks = trees.map_leaves(lambda x: _blank(x) if isinstance(x, Var) else x, regions)
        is_small = sum(each.read(_blank(var)).size for each in blanks) <= _LARGEST_SHARE * size
        return _Written(self._params[var], output, regions) if is_small else None

    def _behind(self, indices: list[Var]) -> list[Node]:
        return backward_slice(Graph({}, self._nodes), indices, {}).nodes if indices else []

    def _are_cheap(self, indices: list[Var]) -> bool:
        """Return whether indices come from the operands by a little integer arithmetic."""
        nodes = self._behind(indices)
        used = {*indices, *(var for node in nodes for var in node.inputs)}
        made = {var for node in nodes for var in node.outputs}
        return (
            len(nodes) <= _MOST_INDEX_OPS
            and not any(node.bodies for node in nodes)
            and all(var.dtype in INTEGERS for var in used)
            and used - made <= self._params.keys() | self._frozen.keys()
        )

    def release(
        self, operands: list[mx.array], outputs: list[mx.array], before: Snapshot
    ) -> dict[int, list[mx.array]]:
        """Swap the written arrays in `operands` and `before` for lazy ones of the same values.

        The call must not have been evaluated. Returns the new slices of each such output.
        """
        given = {var: Input(operands[self._params[var]], "given") for var in self._sources}
        with exactly():
            values = replay(Graph(self._frozen | given, self._index_nodes), self._indices)
        indices = dict(zip(self._indices, values, strict=True))
        slices, kept, swaps = {}, [], {}
        for operand, output, template in self.arrays:
            regions = trees.map_leaves(lambda x: indices[x] if type(x) is Var else x, template)
            old, undone = operands[operand], outputs[output]
            for region in regions:
                kept.append(_copy(region.read(old)))
                undone = region.written(undone, kept[-1])
            slices[output] = [_copy(region.read(outputs[output])) for region in regions]
            swaps[id(old)] = undone
        mx.eval(kept)  # with a wait, since a GPU holds an op's inputs until it has run
        before.swap(swaps)
        operands[:] = [swaps.get(id(array), array) for array in operands]
        return slices


def _needs_its_inputs(node: Node) -> bool:
    """Return whether an op trains, or may fail and leave no output to rebuild an input from."""
    return is_collective(node) or node.op in ops.DIFFERENTIATE or node.op in safety.SOLVERS


def _region(node: Node) -> _Region | None:
    """Return what a node writes of its first operand, if that is all that it does."""
    if node.op != "slice_update" and not indexing.writes_a_subscript(node.op):
        return None
    call = trees.fill(node.template, node.inputs)
    if node.op != "slice_update":
        return _Region(call[0][1])
    given = indexing.by_name("a update start_indices axes", call)
    whole, update = given["a"][1], given["update"][1]
    if whole is not node.inputs[0] or len(update.shape) != len(whole.shape or ()):
        return None
    return _Region(given["start_indices"][1], given["axes"][1], update.shape)


def _variables(regions: list[Any]) -> list[Var]:
    return list(dict.fromkeys(leaf for leaf in trees.leaves(regions) if isinstance(leaf, Var)))


def _blank(var: Var) -> mx.array:
    return blank(var.shape or (), var.dtype)


def _copy(part: mx.array) -> mx.array:
    """Return values that do not share the buffer of the array that they were sliced from."""
    return mx.where(True, part, part)

"""The forward arrays of a replay, and which elements of an op's operands each element comes from.

The links lead through transforms, and into the small earlier evaluations that were kept.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.checks.dtypes import stream_for, to_numpy
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.core import budget
from mlxnan.graph import collectives, functions, ops, trees
from mlxnan.graph.nodes import Call, Graph, Input, Node, Site
from mlxnan.graph.walk import backward_slice, walk
from mlxnan.replay import limits, safety
from mlxnan.replay.observed import Layout
from mlxnan.replay.tapped_run import TappedRun, op_name, operands
from mlxnan.replay.taps import Tap

Flat = np.ndarray  # positions in a flattened array
Sample = tuple[int, ...]  # a position along the axes that `vmap` added

# Ops whose gradient would be 0 for some elements that they read, or overflow.
_LIKE_A_SUM = dict.fromkeys(("any", "all", "max", "min", "prod", "count_nonzero"), "sum")
_LIKE_A_SUM |= dict.fromkeys(("cumprod", "cummax", "cummin", "logcumsumexp"), "cumsum")
_FIRST_LABEL = 1 << 24  # above any integer that a call writes into an array
_BYTES_AN_ELEMENT = 24  # of the arrays that tell where elements come from


@dataclass(eq=False)
class Run:
    """A tapped replay. That of an earlier evaluation makes `reader`, an input of a later one."""

    tapped: TappedRun
    reader: "Tensor | None" = None

    def __post_init__(self) -> None:
        self.earlier: dict[int, Run | None] = {}

    def before(self, tap: int) -> "Tensor | None":
        """Return an input as the result of the evaluation that made it, if that was kept."""
        var = self.tapped.taps[tap].var
        if tap not in self.earlier:
            link = self.tapped.graph.inputs[var].link
            graph = backward_slice(link.graph, [var], {}) if link and link.graph else None
            self.earlier[tap] = None
            # Of a large evaluation only a part is kept, which may lack the array's op.
            if graph is not None and graph.nodes and _can_be_edited(graph):
                with suppressed(*REFUSALS):
                    self.earlier[tap] = Run(TappedRun(graph, [var]), Tensor(self, tap))
        run = self.earlier[tap]
        return Tensor(run, run.tapped.results[var]) if run else None

    def joined(self) -> Graph:
        """Return one graph of this evaluation and the later ones that lead to the fault."""
        graph = self.tapped.graph
        if self.reader is None:
            return graph
        later, var = self.reader.run.joined(), self.reader.tap.var
        inputs = {v: held for v, held in later.inputs.items() if v is not var} | graph.inputs
        return Graph(inputs, list(dict.fromkeys(graph.nodes + later.nodes)))


def _can_be_edited(graph: Graph) -> bool:
    return all(map(_is_plain, walk(graph.nodes))) and not safety.crashing_op(graph)


def _is_plain(node: Node) -> bool:
    is_hidden = node.op == "opaque" or collectives.is_collective(node)
    return not is_hidden and node.late_trace is None and node.op not in ops.REVERSE_MODE


@dataclass(frozen=True, eq=False)
class Elements:
    """Some elements of a tensor."""

    tensor: "Tensor"
    flat: Flat

    @property
    def values(self) -> np.ndarray:
        """Their values in the replay."""
        array = self.tensor.array
        if not array.ndim or not array.size:
            return np.resize(as_float64(array), len(self.flat))
        index = tuple(mx.array(x) for x in np.unravel_index(self.flat, array.shape))
        return as_float64(array[index])

    @property
    def index(self) -> tuple[int, ...]:
        """That of the first."""
        if not len(self.flat):
            return ()
        return tuple(map(int, np.unravel_index(self.flat[0], self.tensor.shape)))

    def where(self, chosen: np.ndarray) -> "Elements":
        """Return those that a mask or a list of positions chooses."""
        return Elements(self.tensor, self.flat[chosen])


@dataclass(frozen=True)
class Tensor:
    """One tap of a run."""

    run: Run
    number: int

    @property
    def tap(self) -> Tap:
        return self.run.tapped.taps[self.number]

    @property
    def array(self) -> mx.array:
        return self.run.tapped.values[self.number]

    @property
    def layout(self) -> Layout:
        return self.run.tapped.layouts[self.number]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def name(self) -> str:
        return op_name(self.tap)

    @property
    def node(self) -> Node | None:
        """The op that computed it in the forward pass."""
        tap = self.tap
        return tap.visit.node if tap.visit and tap.is_computed and not tap.derivative else None

    @property
    def input(self) -> Input | None:
        return self.run.tapped.graph.inputs[self.tap.var] if self.tap.side == "input" else None

    @property
    def site(self) -> Site:
        return self.tap.visit.site if self.tap.visit else self.input.site if self.input else Site()

    @cached_property
    def operands(self) -> list["Tensor"]:
        """The forward operands of its op, or none unless the replay has all of them."""
        visit, found = self.tap.visit, operands(self.run.tapped, self.number)
        is_whole = visit is not None and len(found) == len(visit.node.inputs)
        return [Tensor(self.run, i) for i in found] if is_whole else []

    @cached_property
    def copied(self) -> tuple["Tensor", tuple[int, ...]] | None:
        """The tensor of which it is a copy, and the order of that one's axes in it."""
        if self.node is not None or self.tap.derivative:
            return None
        tapped, axes = self.run.tapped, tuple(range(len(self.shape)))
        if self.input is not None:
            earlier = self.run.before(self.number)
            return (earlier, axes) if earlier else None
        if self.number in tapped.repeats:
            return Tensor(self.run, tapped.repeats[self.number]), axes
        # Into and out of `vmap`, an axis moves.
        for parent in (Tensor(self.run, i) for i in tapped.parents[self.number]):
            for order in itertools.islice(itertools.permutations(axes), 120):
                if len(parent.shape) == len(axes) and not parent.tap.derivative:
                    moved = mx.transpose(parent.array, order, stream=stream_for(parent.array))
                    if mx.array_equal(moved, self.array, equal_nan=True, stream=stream_for(moved)):
                        return parent, order
        return None

    def at(self, index: tuple[int, ...]) -> Elements:
        """Return one element."""
        return Elements(self, np.array([np.ravel_multi_index(index, self.shape) if index else 0]))

    def samples(self) -> Iterator[Sample]:
        """Yield each sample, or `()` once outside `vmap`."""
        yield from np.ndindex(self.shape[: self.tap.batch])

    def sample_of(self, operand: "Tensor", sample: Sample) -> Sample:
        """Return the operand's sample that goes into one of ours. It may lack some of the axes."""
        own = operand.shape[: operand.tap.batch]
        for axes in itertools.combinations(range(len(sample)), len(own)):
            if tuple(self.shape[axis] for axis in axes) == own:
                return tuple(sample[axis] for axis in axes)
        raise ValueError("the operand is mapped over other axes")

    def written(self, values: list[Any]) -> list[Any]:
        """Return an element-wise op's arguments as written, with `values` for its arrays."""
        assert self.tap.visit is not None
        node = self.tap.visit.node
        args, kwargs = trees.fill(node.template, values)
        given = [*args, *(value for key, value in kwargs.items() if key != "stream")]
        return given[::-1] if ops.is_reflected(node) else given

    @property
    def is_elementwise(self) -> bool:
        """Whether each element comes from the same element of each operand."""
        if self.name == "array":  # which also stacks a list
            return [x.shape for x in self.operands] == [self.shape]
        return self.name in ops.ELEMENTWISE | ops.RELATIONS | ops.LOGIC

    @property
    def is_move(self) -> bool:
        """Whether its op only places the elements of its operands."""
        return self.name in ops.MOVES - {"view"} and not self.is_elementwise

    def data_positions(self) -> list[int]:
        """Return the positions of the operands that hold values, and not indices."""
        assert self.node is not None
        every, last = list(range(len(self.operands))), self.node.template[0][-1:]
        if self.name in ("setitem", "put_along_axis") or self.name.startswith("at."):
            is_array = last == (trees.Hole,) or (self.name == "put_along_axis" and len(every) > 2)
            return [0, every[-1]] if is_array else [0]
        if self.name == "slice_update":
            return every[:2]
        if self.is_move and self.name not in ops.JOINS | {"broadcast_arrays", "meshgrid"}:
            return [0]
        if self.is_move or self.name in ops.REDUCTIONS | {"matmul", "cumsum"}:
            return every
        return [n for n in every if masks.is_float(self.operands[n].layout)]

    def rerun(self, sample: Sample, changed: dict[int, mx.array], function: Any = None) -> mx.array:
        """Run the op on one sample, with other arrays for some operands."""
        assert self.node is not None
        given = [
            changed[n] if n in changed else x.array[self.sample_of(x, sample)]
            for n, x in enumerate(self.operands)
        ]
        call: Call = trees.fill(self.node.template, given)
        if self.is_move:  # of labels, which no cast or constant may spoil
            call = trees.map_leaves(_for_labels, call)
        function = function or functions.function_of(self.node)
        return safety.run(self.node.op, function, call)[self.tap.position]

    def labels(self, sample: Sample) -> tuple[Flat, dict[int, range]]:
        """Number the operands' elements. Return the numbers after a move, and each one's range."""
        ranges, changed, start = {}, {}, _FIRST_LABEL
        for n in self.data_positions():
            shape = self.operands[n].shape[self.operands[n].tap.batch :]
            ranges[n] = range(start, start := start + math.prod(shape))
            changed[n] = mx.arange(ranges[n].start, start, dtype=mx.int32).reshape(shape)
        return np.array(self.rerun(sample, changed)).reshape(-1), ranges


def _for_labels(leaf: Any) -> Any:
    return mx.int32 if isinstance(leaf, mx.Dtype) else 0 if isinstance(leaf, float) else leaf


def as_float64(array: mx.array) -> np.ndarray:
    """Copy an array of any real dtype to numpy."""
    mx.eval(array)
    return to_numpy(array).real.astype(np.float64)


def maker(elements: Elements) -> Elements:
    """Return the same elements in the op or the input that made them."""
    while copied := elements.tensor.copied:
        (parent, order), flat = copied, elements.flat
        if list(order) != sorted(order):
            index = np.unravel_index(flat, elements.tensor.shape)
            flat = np.ravel_multi_index([index[n] for n in np.argsort(order)], parent.shape)
        elements = Elements(parent, flat)
    return elements


def sources(elements: Elements) -> list[Elements]:
    """Return, for each operand in turn, its elements that these come from. It may be unknown."""
    tensor, found = elements.tensor, []
    budget.check()
    if tensor.node is None or not tensor.operands or not len(elements.flat):
        return []
    if not tensor.is_elementwise:
        size = sum(x.layout.size for x in (tensor, *tensor.operands))
        limits.room_for_an_experiment().require(_BYTES_AN_ELEMENT * size)
    with suppressed(IndexError, *REFUSALS):
        batch = tensor.tap.batch
        size = math.prod(tensor.shape[batch:])
        parts: list[list[Flat]] = [[] for _ in tensor.operands]
        for first in np.unique(elements.flat // size):
            sample = tuple(map(int, np.unravel_index(first, tensor.shape[:batch])))
            within = elements.flat[elements.flat // size == first] % size
            for n, flat in _within_a_sample(tensor, sample, within).items():
                operand = tensor.operands[n]
                start = operand.at(_padded(tensor.sample_of(operand, sample), operand)).flat[0]
                parts[n].append(start + flat)
        for operand, part in zip(tensor.operands, parts, strict=True):
            found.append(Elements(operand, np.concatenate([*part, np.zeros(0, int)])))
    return found


def _padded(sample: Sample, tensor: Tensor) -> tuple[int, ...]:
    return sample + (0,) * (len(tensor.shape) - len(sample))


def _within_a_sample(tensor: Tensor, sample: Sample, flat: Flat) -> dict[int, Flat]:
    shape = tensor.shape[len(sample) :]
    shapes = [x.shape[x.tap.batch :] for x in tensor.operands]
    if tensor.is_elementwise:
        return {n: before_broadcast(flat, shape, own) for n, own in enumerate(shapes)}
    if tensor.is_move:
        labels, ranges = tensor.labels(sample)
        own = labels[flat]
        return {n: own[(r.start <= own) & (own < r.stop)] - r.start for n, r in ranges.items()}
    # Any other op is asked by its gradient, at harmless values. A reduction reads what a sum does.
    positions = tensor.data_positions()
    like_a_sum = _LIKE_A_SUM.get(tensor.name)

    def forward(*primals: mx.array) -> mx.array:
        changed = dict(zip(positions, primals, strict=True))
        return tensor.rerun(sample, changed, like_a_sum and getattr(mx, like_a_sum))

    seed = np.zeros(math.prod(shape), np.float32)
    seed[flat] = 1
    primals = [mx.linspace(1, 2, math.prod(shapes[n])).reshape(shapes[n]) for n in positions]
    slopes = mx.vjp(forward, primals, [mx.array(seed).reshape(shape)])[1] if positions else []
    return {n: np.flatnonzero(np.array(x != 0)) for n, x in zip(positions, slopes, strict=True)}


def before_broadcast(flat: Flat, shape: tuple[int, ...], own: tuple[int, ...]) -> Flat:
    """Return the positions in an array of shape `own` that were broadcast to these."""
    if not own:
        return np.zeros_like(flat)
    index = np.unravel_index(flat, shape)[len(shape) - len(own) :]
    return np.asarray(np.ravel_multi_index(index, own, mode="clip"))

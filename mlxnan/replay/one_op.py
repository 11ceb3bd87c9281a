"""One op on its own: its operands at one element, and a run of it or of its vjp."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name, to_numpy
from mlxnan.containment import suppressed
from mlxnan.graph import devices, functions, trees
from mlxnan.graph.devices import SMALLEST_NORMAL, flushes
from mlxnan.graph.nodes import Call, Node
from mlxnan.graph.ops import ELEMENTWISE, WIDEN_THEIR_RESULT, display_name, is_reflected
from mlxnan.replay import grad_mode, safety
from mlxnan.replay.tapped_run import TappedRun
from mlxnan.report.words import number, unrounded

Index = tuple[int, ...]


@dataclass(frozen=True)
class OpAtIndex:
    """One element that one op gave. Under `vmap`, all arrays are those of its own sample."""

    node: Node
    call: Call  # None stands for an operand that was not needed, and so not observed
    array: mx.array  # that holds the element
    index: Index
    output: mx.array | None  # of the forward pass
    arriving: mx.array | None  # the gradient of that output, in the backward pass
    position: int  # of the output, or in the backward pass of the operand
    derivative: tuple[str, ...]
    under_grad: bool = False  # it ran inside a gradient transform, and that chose its kernel
    is_higher_order: bool = False  # it comes of differentiating a derivative of the op

    @property
    def name(self) -> str:
        return display_name(self.node)

    @property
    def value(self) -> Any:
        return self.array[self.index].item()

    @property
    def operands(self) -> list[Any]:
        """Its arrays, and for an element-wise op its numbers, in the order they were written."""
        kinds = (mx.array, np.ndarray, int, float) if self.name in ELEMENTWISE else mx.array
        args, kwargs = self.call
        given = args, {name: value for name, value in kwargs.items() if name != "key"}
        found = [leaf for leaf in trees.leaves(given) if isinstance(leaf, kinds)]
        return found[::-1] if is_reflected(self.node) else found

    @property
    def dtype(self) -> mx.Dtype:
        """The dtype that the op computes in: its operands', if it widens only its result."""
        given = [x.dtype for x in trees.arrays(self.call) if masks.is_float(x)]
        widest = max(given, key=lambda dtype: dtype.size, default=self.array.dtype)
        widens_last = self.name in WIDEN_THEIR_RESULT and not self.derivative
        return widest if widens_last else self.array.dtype

    def as_the_device_reads(self, operand: Any) -> Any:
        """Return the operand, or a copy with 0 for each subnormal that its device flushes."""
        dtype = operand.dtype if isinstance(operand, mx.array) else self.array.dtype
        if not isinstance(operand, (mx.array, float)) or not flushes(self.node.device, dtype):
            return operand
        if isinstance(operand, float):
            return 0.0 if 0 < abs(operand) < SMALLEST_NORMAL else operand
        values = to_numpy(operand)
        tiny = (values != 0) & (np.abs(values) < SMALLEST_NORMAL)
        return mx.where(mx.array(tiny), 0, operand, stream=mx.cpu) if tiny.any() else operand

    def at(self, operand: Any) -> Any:
        """Return the operand's value at this element, or None if no single one belongs to it."""
        if operand is None or self.name not in ELEMENTWISE:
            return None
        if isinstance(operand, (int, float)):
            return operand
        if self.name == "array" and operand.shape != self.array.shape:
            return None
        with suppressed(ValueError):  # the gradient of a broadcast operand sums over many
            return mx.broadcast_to(mx.array(operand), self.array.shape)[self.index].item()
        return None

    def numbers(self) -> list[Any] | None:
        """Return the value of every operand at this element, if each has one."""
        found = [self.at(operand) for operand in self.operands]
        return found if found and None not in found and self.name != "array" else None

    def describe(self) -> tuple[str, ...]:
        """Return the report's text for each operand, and for the arriving gradient."""
        lines = [self._describe(operand) for operand in self.operands]
        if self.arriving is not None:
            lines.append(f"arriving gradient {self._describe(self.arriving)}")
        return tuple(lines)

    def _describe(self, operand: Any) -> str:
        if (value := self.at(operand)) is not None:
            return unrounded(value)
        array = mx.array(operand)
        here = array[self.index] if array.size > 1 and array.shape == self.array.shape else None
        if here is None or not masks.bad(here):
            return summary(array)
        return f"{summary(array)}, here {number(here.item())}"


def summary(array: mx.array) -> str:
    """Return an array's dtype, shape, range and non-finite counts as text."""
    if array.size == 1:
        return number(array.item())
    parts = [f"{dtype_name(array.dtype)} {list(array.shape)}"]
    counts = checks.statistics(array)
    if (low := counts.finite_min) is not None and (high := counts.finite_max) is not None:
        all_same = f"{'all' if counts.first_bad is None else 'else'} {number(low)}"
        parts.append(all_same if low == high else f"from {number(low)} to {number(high)}")
    for how_many, what in (counts.nan, "NaN"), (counts.posinf, "+inf"), (counts.neginf, "-inf"):
        if how_many:
            parts.append(f"{how_many:,} {what}")
    return ", ".join(parts)


def element(tapped: TappedRun, i: int, index: Index) -> OpAtIndex | None:
    """Return the op that computed tap `i`, at one index, or None if no op did."""
    tap = tapped.taps[i]
    if tap.visit is None or not tap.is_computed:
        return None

    node, ports = tap.visit.node, tapped.by_visit[tap.visit]
    # An outer transform's gradient of an operand has one "vjp", like the inner one's. Only what it
    # is computed from tells them apart.
    sources = [tapped.taps[j] for j in tapped.parents[i]]
    is_higher_order = any(len(t.derivative) > 1 for t in (tap, *sources) if t.visit == tap.visit)
    # Of the gradients, only the one that arrives is read, and it alone gives no higher derivative.
    has_one = tap.side == "operand" and not is_higher_order
    arrives_at = ("output", 0, tap.derivative) if has_one else None
    read: dict[tuple[str, int, tuple[str, ...]], int] = {}
    for j in ports:
        port = tapped.taps[j].side, tapped.taps[j].position, tapped.taps[j].derivative
        if not tapped.taps[j].derivative or (port == arrives_at and j in tapped.parents[i]):
            read[port] = j
    values = tapped.values.fetch([i, *read.values()])

    def sample(j: int | None) -> mx.array | None:
        if j is None or (batch := tapped.taps[j].batch) not in (0, tap.batch):
            return None
        return values[j][index[:batch]]

    operands = (sample(read.get(("operand", n, ()))) for n in range(len(node.inputs)))
    call, array = trees.fill(node.template, operands), sample(i)
    arriving = sample(read.get(arrives_at)) if arrives_at else None
    output = sample(read.get(("output", 0, ())))
    if output is None and display_name(node) in ELEMENTWISE:  # only its gradient was used
        with suppressed(TypeError, ValueError):
            output = trees.arrays(functions.function_of(node)(*call[0], **call[1]))[0]
    index, under_grad = index[tap.batch :], grad_mode.matters(tap.visit)
    kind = tap.position, tap.derivative, under_grad, is_higher_order
    return OpAtIndex(node, call, array, index, output, arriving, *kind)


def run_alone(
    node: Node,
    call: Call,
    position: int,
    arriving: mx.array | None = None,
    tangents: dict[int, mx.array] | None = None,
    under_grad: bool = False,
    on_the_cpu: bool = False,
) -> mx.array:
    """Return an op's output at `position`, or its tangent, or the gradient of that operand."""
    template, operands = trees.split(call)
    function = _cpu_function(node) if on_the_cpu else functions.function_of(node)
    varied = list(tangents or ([] if arriving is None else [position]))

    def forward(*primals: mx.array) -> list[mx.array]:
        arrays = dict(enumerate(operands)) | dict(zip(varied, primals, strict=False))
        return safety.run(node.op, function, trees.fill(template, arrays.values()))

    with nullcontext() if on_the_cpu else devices.made_default(node.device):
        outputs = grad_mode.call(forward) if under_grad else forward()
        # A transform would copy them on its own stream.
        primals = [mx.stop_gradient(operands[n], stream=mx.cpu) for n in varied]
        if tangents:
            given = [x.astype(operands[n].dtype, stream=mx.cpu) for n, x in tangents.items()]
            return mx.jvp(forward, primals, given)[1][position]
        if arriving is None:
            return outputs[position]
        arriving = arriving.astype(outputs[0].dtype, stream=mx.cpu)
        return mx.vjp(lambda x: forward(x)[0], primals, [arriving])[1][0]


def _cpu_function(node: Node) -> functions.Function:
    """Return the op with `stream=mx.cpu`, since `mx.stream` would move other threads' ops too."""
    is_operator = node.op.startswith("array.__")
    function = getattr(mx, display_name(node)) if is_operator else functions.function_of(node)

    def on_the_cpu(*args: Any, **kwargs: Any) -> Any:
        in_order = args[::-1] if is_reflected(node) else args
        return function(*in_order, **kwargs | {"stream": mx.cpu})

    return on_the_cpu

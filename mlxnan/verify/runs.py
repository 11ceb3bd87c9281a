"""A replay that keeps each op's call, and the ways to run one such call again."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.dtypes import NARROW
from mlxnan.graph import collectives, devices, ops, trees
from mlxnan.graph.functions import function_of
from mlxnan.graph.nodes import Call, Graph, Node, Var
from mlxnan.graph.walk import Visit
from mlxnan.replay import safety
from mlxnan.replay.edits import widener
from mlxnan.replay.interpreter import Interpreter, Run, replay
from mlxnan.replay.taps import gradient_hook

CPU = devices.DEVICES["cpu"]
INTEGERS = [mx.int8, mx.uint8, mx.int16, mx.uint16, mx.int32, mx.uint32]  # that have a wider one
_wide_floats, _wide_integers = widener(NARROW, mx.float32), widener(INTEGERS, mx.int64)


@dataclass(eq=False)
class OpRun:
    """One op's real call in a replay, with lazy arrays."""

    visit: Visit
    call: Call
    outputs: list[mx.array]
    varying: list[int]  # the operands that a gradient goes to, which a frozen weight is not
    cotangents: dict[int, mx.array] = field(default_factory=dict)  # by output


def with_wide_floats(call: Call) -> Call:
    """Return a call with float32 in the place of float16 and bfloat16."""
    return trees.map_leaves(_wide_floats, call)  # type: ignore[no-any-return]


def with_wide_integers(call: Call) -> Call:
    """Return a call with int64 in the place of the narrower integers."""
    return trees.map_leaves(_wide_integers, call)  # type: ignore[no-any-return]


def is_fixed(node: Node) -> bool:
    """Return whether an op has another meaning, or none, in another dtype or on another device."""
    if node.op.startswith(("random.", collectives.PREFIX)) or "function" in node.options:
        return True
    return ops.display_name(node) in ("view", *ops.QUANTIZERS)


def in_vmap(visit: Visit) -> bool:
    """Return whether an op's arrays are stand-ins of `vmap`, which cannot be evaluated."""
    return any(outer.node.op == "vmap" for outer in visit.ancestry()[1:])


def run_op(node: Node, call: Call, device: mx.Device | None = None) -> list[mx.array]:
    """Run an op on a call, on its own device unless another is given."""
    if device is not None:
        call = trees.map_leaves(lambda leaf: device if devices.is_device(leaf) else leaf, call)
    with devices.made_default(device or node.device):
        return safety.run(node.op, function_of(node), call)


def gradients(run: OpRun, call: Call, device: mx.Device | None = None) -> list[mx.array]:
    """Return the gradients of a call's varying floats, for the cotangents that the op got."""
    template, operands = trees.split(call)
    floats = [i for i in run.varying if masks.is_float(operands[i])]

    def forward(*primals: mx.array) -> list[mx.array]:
        given = dict(enumerate(operands)) | dict(zip(floats, primals, strict=True))
        outputs = run_op(run.visit.node, trees.fill(template, given.values()), device)
        return [outputs[i].astype(mx.float32) for i in run.cotangents]

    cotangents = [x.astype(mx.float32) for x in run.cotangents.values()]
    return list(mx.vjp(forward, [operands[i] for i in floats], cotangents)[1])


def op_runs(graph: Graph) -> list[OpRun]:
    """Return the run of each op, in order. Under `vmap` it is that for the last example."""
    keeper = _Keeper()
    try:
        replay(graph, [], keeper.hook, keeper.values(graph))
        return keeper.runs
    finally:  # MLX keeps the gradient hooks, which keep the keeper
        keeper.close()


class _Keeper:
    def __init__(self) -> None:
        self.runs: list[OpRun] = []
        self._values: dict[Var, mx.array] = {}
        self._varying: set[Var] = set()
        self._is_batched = False

    def values(self, graph: Graph) -> dict[Var, mx.array]:
        self._values = {var: held.array for var, held in graph.inputs.items()}
        return self._values

    def close(self) -> None:
        self.runs, self._values = [], {}

    def hook(self, visit: Visit, call: Call, run: Run) -> list[mx.array]:
        node = visit.node
        if self._is_batched:
            return run(call)
        varying = [i for i, var in enumerate(node.inputs) if var in self._varying]
        if node.bodies:
            self._values.update(zip(node.bodies[0].params, trees.arrays(call), strict=False))
            if varying or node.op in ops.REVERSE_MODE:
                self._varying.update(var for body in node.bodies for var in body.params)
        if node.op == "vmap":
            outputs = self._vmap(visit, call, run)
        elif node.bodies:
            outputs = run(call)
        else:
            self.runs.append(OpRun(visit, call, outputs := run(call), varying))
            if varying and _has_one_gradient(visit):
                outputs = [self._tapped(x, i) for i, x in enumerate(outputs)]
        self._values.update(zip(node.outputs, outputs, strict=True))
        if visit.transformed and (varying or node.bodies):
            self._varying.update(node.outputs)
        return outputs

    def _tapped(self, array: mx.array, output: int) -> mx.array:
        if not masks.is_float(array) or array.dtype == mx.float64:
            return array
        return gradient_hook(array, partial(self._note, len(self.runs) - 1, output))

    def _note(self, position: int, output: int, cotangent: mx.array) -> mx.array:
        self.runs[position].cotangents[output] = cotangent
        return cotangent

    def _vmap(self, visit: Visit, call: Call, run: Run) -> list[mx.array]:
        body, axes = visit.node.bodies[0], visit.node.options.get("in_axes", 0)
        self._values.update(zip(body.params, _last_example(call[0], axes), strict=True))
        Interpreter(self._values, self.hook).run(body.nodes, visit)
        self._is_batched = True
        try:
            return run(call)
        finally:
            self._is_batched = False


def _has_one_gradient(visit: Visit) -> bool:
    """Return whether just one backward pass goes through an op, and with no batch axis."""
    outer = [each.node.op for each in visit.ancestry()[1:]]
    derivatives = [op for op in outer if op in ops.DIFFERENTIATE]
    return len(derivatives) == 1 and derivatives[0] != "jvp" and "vmap" not in outer


def _last_example(tree: Any, axes: Any) -> list[mx.array]:
    """Return the arrays of a tree, each without the axis that `in_axes` gives it."""
    if axes is None or isinstance(axes, int):
        found = trees.arrays(tree)
        return [x if axes is None else x[(*[slice(None)] * (axes % x.ndim), -1)] for x in found]
    if isinstance(tree, dict):
        return [x for key in tree for x in _last_example(tree[key], axes[key])]
    if len(tree) == 1 and (isinstance(axes, dict) or len(axes) != 1):  # those of the one argument
        return _last_example(tree[0], axes)
    return [x for pair in zip(tree, axes, strict=True) for x in _last_example(*pair)]

"""A replay in float64 on the CPU, which stands for exact arithmetic when fixes are judged."""

import math
import threading
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.checks.dtypes import NARROW
from mlxnan.graph import devices, functions, ops, trees
from mlxnan.graph.names import Names
from mlxnan.graph.nodes import Call, Graph, Input, Var
from mlxnan.graph.walk import Visit
from mlxnan.replay import safety
from mlxnan.replay.edits import widener
from mlxnan.replay.interpreter import Run
from mlxnan.replay.tapped_run import TappedRun, op_name
from mlxnan.replay.taps import Tap

_MOST_ELEMENTS = 1 << 26  # in all of a replay's arrays: more would take the CPU minutes
_NOISE = 1e-7  # by which float64 itself may leave a closed domain
_NARROWER = [mx.float16, mx.bfloat16, mx.float32]
_HAVE_FLOAT64 = ops.ELEMENTWISE | ops.HAVE_FLOAT64 | ops.RELATIONS | (ops.MOVES - {"view"})


def is_possible(tapped: TappedRun) -> bool:
    """Return whether the graph is small, and no other thread would be moved to the CPU with it."""
    size = sum(x.size for i, x in tapped.layouts.items() if i not in tapped.repeats)
    is_alone = mx.default_device() == mx.Device(mx.cpu) or threading.active_count() == 1
    return size <= _MOST_ELEMENTS and is_alone


def _number(value: Any) -> mx.array:
    return mx.array(np.array(value, np.float64), dtype=mx.float64)


def unrounded_inputs(graph: Graph) -> dict[Var, mx.array]:
    """Return the inputs for which the program's own numbers are known."""
    known = ((v, x) for v, x in graph.inputs.items() if x.literal is not None)
    return {v: _number(x.literal) for v, x in known if mx.issubdtype(v.dtype, mx.floating)}


def rounded_inputs(taps: list[Tap], graph: Graph, names: Names) -> list[Input]:
    """Return the taps' inputs, weights apart, that came to a graph in 16 bits."""
    read = (t.var for t in taps if t.side == "input" and t.var.dtype in NARROW)
    given = (graph.inputs[var] for var in read if var in graph.inputs and var not in names.weights)
    return [x for x in given if x.literal is None]


def is_factorization(tap: Tap) -> bool:
    """Return whether an op runs in float32 here, although it may lose every digit."""
    name = op_name(tap)
    return name.startswith("linalg.") and name not in ("linalg.norm", "linalg.cross")


def _exp(x: mx.array) -> mx.array:
    return mx.power(_number(math.e), x)


def _softmax(x: mx.array, axis: Any = None, **_: Any) -> mx.array:
    weights = _exp(x - mx.stop_gradient(x.max(axis, keepdims=True)))
    return weights / weights.sum(axis, keepdims=True)


# Older versions of MLX compute these in float32 whatever the dtype.
_BY_HAND: dict[str, Callable[..., mx.array]] = {
    "exp": lambda x, **_: _exp(x),
    "sigmoid": lambda x, **_: _exp(-mx.logaddexp(-x, 0)),
    "softmax": _softmax,
}


def in_float64(visit: Visit, call: Call, run: Run) -> list[mx.array]:
    """Run an op in float64, or in float32 if it may lack that. The default device is the CPU."""
    # Where this hook is built into a graph, each op has made its own device the default.
    with devices.made_default(mx.Device(mx.cpu)):
        return _widened(visit, call, run)


def _widened(visit: Visit, call: Call, run: Run) -> list[mx.array]:
    node, name = visit.node, ops.display_name(visit.node)
    if node.bodies:
        return run(call)
    if name == "view" or "function" in node.options:  # which need the dtypes that they had
        given = zip(trees.arrays(call), node.inputs, strict=True)
        call = trees.fill(node.template, (x.astype(var.dtype) for x, var in given))
        return run(call)
    wide = mx.float64 if name in _HAVE_FLOAT64 else mx.float32
    args, kwargs = trees.map_leaves(widener([*_NARROWER, mx.float64], wide), call)
    kwargs = {key: value for key, value in kwargs.items() if key != "stream"}
    if name in ops.CLOSED_DOMAINS and masks.is_float(args[0]):
        domain = ops.DOMAINS[name]
        inside = mx.stop_gradient(mx.clip(args[0], domain.low, domain.high) - args[0])
        args = (args[0] + mx.where(mx.abs(inside) < _NOISE, inside, 0), *args[1:])
    function = _BY_HAND.get(name) or functions.function_of(node)
    return safety.run(node.op, function, (args, kwargs))

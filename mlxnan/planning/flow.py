"""A recorded graph as a flat list of ops, with what decides their dtypes. It holds no array."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

import mlx.core as mx

from mlxnan.checks.dtypes import dtype_name
from mlxnan.core.precision_plan import HALF_DTYPES, Name, name_of
from mlxnan.graph import ops
from mlxnan.graph.nodes import Graph, Node, Site, Var
from mlxnan.graph.walk import Visit
from mlxnan.replay.edits import PRODUCTS, source_key
from mlxnan.report.words import at

Key = tuple[Name, tuple[str, ...]]  # a module, and a `source_key`
OUTSIDE: Name = ()  # of all modules
OPTIMIZER: Name = ("<optimizer>",)
_MODULE_METHODS = os.path.join("nn", "layers", "base.py")  # `set_dtype`, `update` and the like


@dataclass(eq=False, slots=True)
class Value:
    """One array, which may have crossed transforms under several `Var`s."""

    dtype: str  # as recorded
    producer: "int | None" = None  # by its position in the flow
    module: Name = OUTSIDE  # that made it, or whose weight it is
    is_weight: bool = False
    is_derivative: bool = False  # or computed from one
    arrives_wide: bool = False  # an input too large for its dtype, which a plan will have widened

    @property
    def is_half(self) -> bool:
        return self.dtype in HALF_DTYPES

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


@dataclass(eq=False, slots=True)
class Op:
    """One visit of an op. Its `key` is the same in every call, and in every run of the program."""

    key: Key
    name: str
    module: Name
    inputs: list[Value]
    outputs: list[Value]
    is_product: bool = False
    where: str = ""

    @property
    def is_half(self) -> bool:
        return any(value.is_half for value in self.outputs)

    @property
    def only_moves(self) -> bool:
        """Whether its values are those of its operands, with no cast."""
        return self.name in ops.MOVES and self.name not in ops.CASTS and self.name != "setitem"


@dataclass
class Flow:
    """Ops in the order they ran, of one evaluation or of several."""

    ops: list[Op] = field(default_factory=list)

    def modules(self) -> set[Name]:
        """Return the modules that ran an op of their own."""
        return {op.module for op in self.ops} - {OUTSIDE}

    def parents(self) -> set[Name]:
        """Return the modules that hold one of those."""
        return {name[:end] for name in self.modules() for end in range(len(name))}

    def keys(self) -> frozenset[Key]:
        return frozenset(op.key for op in self.ops)

    def extend(self, other: "Flow") -> None:
        """Append the ops of a later evaluation, whose values are then this flow's."""
        for op in other.ops:
            for value in op.outputs:
                value.producer = len(self.ops)
            self.ops.append(op)


class Flattened:
    """The flow of one graph, and the way from its visits and variables to that.

    `earlier` has the values that other flows made. A last op reads the `results`.
    """

    def __init__(
        self, graph: Graph, results: Iterable[Var], earlier: dict[Var, Value] | None = None
    ) -> None:
        self.flow = Flow()
        self.ops: dict[Visit, Op] = {}
        self.operands: dict[Visit, list[Value]] = {}  # of transforms
        self.weights: dict[tuple[Name, str], Value] = {}
        self.values = {var: (earlier or {}).get(var) or _new(var) for var in graph.inputs}
        self._inputs = set(self.values.values())
        self.stored: set[Value] = set()
        self._module = OUTSIDE
        self._add(graph.nodes, None, "call")
        read = [self.values[var] for var in results]
        forward = [value for value in read if not value.is_derivative]
        self.flow.ops.append(Op((OUTSIDE, ()), "eval", OUTSIDE, forward, []))

    def _add(self, nodes: list[Node], parent: Visit | None, role: str) -> None:
        for node in nodes:
            visit, inputs = Visit(node, parent, role), [self.values[v] for v in node.inputs]
            if not node.bodies:
                self._add_op(visit, inputs)
                continue
            self.operands[visit] = inputs
            for body in node.bodies:
                self.values.update({var: _new(var, is_derivative=True) for var in body.params})
                if body.role == "call":
                    self.values.update(zip(body.params, inputs, strict=False))
                self._add(body.nodes, visit, body.role)
            returned = [] if node.op == "grad" else [self.values[v] for v in node.bodies[0].outputs]
            self.values.update({var: _new(var, is_derivative=True) for var in node.outputs})
            self.values.update(zip(node.outputs, returned, strict=False))

    def _note_stored(self, value: Value) -> None:
        """Note a weight, and what it was cast from: loading is lazy, and so may be in the graph."""
        self.stored.add(value)
        if value.producer is not None and value not in self._inputs:
            maker = self.flow.ops[value.producer]
            for source in maker.inputs if maker.name in ops.CASTS else ():
                self._note_stored(source)

    def _add_op(self, visit: Visit, inputs: list[Value]) -> None:
        node, site = visit.node, visit.site
        module = self._module = _module_of(site, self._module)
        for var, attribute in node.weights.items() if module not in (OUTSIDE, OPTIMIZER) else ():
            weight = self.values[var]
            weight.module, weight.is_weight = module, True
            self._note_stored(weight)
            self.weights[module, attribute] = weight
        is_derivative = any(value.is_derivative for value in inputs)
        outputs = [
            Value(dtype_name(var.dtype), len(self.flow.ops), module, is_derivative=is_derivative)
            for var in node.outputs
        ]
        self.values.update(zip(node.outputs, outputs, strict=True))
        key, name = (module, source_key(visit)), ops.display_name(node)
        is_product = visit in PRODUCTS and module != OPTIMIZER
        self.ops[visit] = Op(key, name, module, inputs, outputs, is_product, at(site.frame))
        self.flow.ops.append(self.ops[visit])


def _new(var: Var, is_derivative: bool = False) -> Value:
    return Value(dtype_name(var.dtype), is_derivative=is_derivative)


def _module_of(site: Site, last: Name) -> Name:
    for frame in site.stack:
        if frame.in_mlx and frame.function == "apply_gradients":
            return OPTIMIZER
    if site.module is None or any(
        frame.in_mlx and frame.file.endswith(_MODULE_METHODS) for frame in site.stack
    ):
        return OUTSIDE
    model = site.module.model_class()
    # A module that was made for one call, as in `nn.GELU()(x)`, counts as its caller's code.
    return last if model is None else name_of(model, site.module.name())


def half_dtype(flow: Flow) -> mx.Dtype | None:
    """Return the half dtype in which a flow computes, if it does more than move or draw values."""
    computing = (
        op
        for op in flow.ops
        if op.outputs and op.name not in ops.MOVES and not op.name.startswith("random.")
    )
    found = {
        value.dtype
        for op in computing
        if op.name not in (*ops.QUANTIZERS, *ops.READ_ONLY_A_SHAPE)
        for value in op.inputs
    }
    return mx.float16 if "float16" in found else mx.bfloat16 if "bfloat16" in found else None

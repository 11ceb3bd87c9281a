"""Taint tracking of meaningless finite values, which a `where`, a slice or a mask may discard."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.masks import Mask
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.graph import indexing, ops, trees
from mlxnan.graph.devices import device_for
from mlxnan.graph.functions import transform
from mlxnan.graph.nodes import Call, Graph, Node, Var
from mlxnan.graph.walk import Visit
from mlxnan.replay.interpreter import CannotReplay, Interpreter, Run
from mlxnan.silent import swallowers

_ELEMENTWISE = ops.ELEMENTWISE | ops.LOGIC | ops.TESTS | ops.COMPARISONS | {"nan_to_num"}
_ELEMENTWISE -= {"array", "asarray", "allclose", "array_equal"}
_REDUCTIONS = "sum mean max min prod any all var std logsumexp argmax argmin".split()  # noqa: SIM905
_LINEAR = ("matmul", "einsum", "inner", "outer", "tensordot")  # in each operand

Slots = Literal["all", "first", "last"]  # of a sorted row, whose last hold the NaN


class Start(NamedTuple):
    """The bad elements of a swallower's operand, or with no `var`, an op's indices out of range."""

    visit: Visit
    var: Var | None = None
    mask: Mask | None = None
    axis: int | None = None  # that the op works along
    slots: Slots = "all"


def spoiled(
    graph: Graph, wanted: list[Var], starts: Sequence[Start], inputs: Mapping[Var, Mask] = {}
) -> dict[Var, Mask]:
    """Return the elements of wanted values that the starts, or tainted inputs, reach.

    In doubt, they reach all.
    """
    taint = _Taint(graph, starts, inputs)
    with suppressed(CannotReplay, *REFUSALS), device_for(graph):  # an op may take no masks
        try:
            taint.run(graph.nodes)
        finally:
            taint.values.clear()  # MLX keeps custom rules alive, and they would keep all values
        found = {var: taint.by_var[var] for var in wanted if var in taint.by_var}
        if not taint.is_lost:
            return {var: mask for var, mask in found.items() if mask.any()}
    return dict.fromkeys(wanted, mx.array(True))


class _Taint(Interpreter):
    """A replay that carries a mask beside each array, since integers cannot carry a NaN."""

    def __init__(self, graph: Graph, starts: Sequence[Start], inputs: Mapping[Var, Mask]) -> None:
        super().__init__({var: held.array for var, held in graph.inputs.items()}, self._visit)
        self._starts: dict[Visit, list[Start]] = {}
        for start in starts:
            self._starts.setdefault(start.visit, []).append(start)
        self.by_var = {v: mx.broadcast_to(m, self.values[v].shape) for v, m in inputs.items()}
        self._operands: dict[int, Mask] = {}  # of the op that is being looked at, by id
        # It began in a rule of a custom function, whose values MLX passes on unseen.
        self.is_lost = any(v.role != "call" for s in starts for v in s.visit.ancestry())

    def _visit(self, visit: Visit, call: Call, run: Run) -> list[mx.array]:
        node = visit.node
        if node.bodies:
            return (
                self._batched(visit, call) if node.op == "vmap" else self._through(node, call, run)
            )
        outputs, starts = run(call), self._starts.get(visit, [])
        given = dict(zip(node.inputs, trees.split(call)[1], strict=True))
        self._operands = {id(x): self.by_var[var] for var, x in given.items() if var in self.by_var}
        if any(start.var is None for start in starts):
            self._taint_indices(node, call)
        found = self._passed_on(node, call, run, outputs) if self._operands else []
        for start in (start for start in starts if start.var is not None):
            own = [_made_of(start, given[start.var], output) for output in outputs]  # type: ignore[index]
            found = [a | b for a, b in zip(found, own, strict=True)] if found else own
        pairs = zip(found, outputs, strict=False)
        self._set(node.outputs, [mx.broadcast_to(mask, array.shape) for mask, array in pairs])
        return outputs

    def _taint_indices(self, node: Node, call: Call) -> None:
        for limit in indexing.limits(node.op, call):
            if not isinstance(indices := limit.indices, mx.array) or limit.part is not None:
                raise CannotReplay("only an array of indices is followed")
            wide = indices.astype(mx.int64)
            outside = (wide < limit.low) | (wide >= limit.bound)
            self._operands[id(indices)] = self._mask(indices) | outside

    def _through(self, node: Node, call: Call, run: Run) -> list[mx.array]:
        """Pass the masks through a node with a body. A tainted loss taints all its gradients."""
        given, first = [self.by_var.get(var) for var in node.inputs], node.bodies[0]
        for body in node.bodies:
            self._set(body.params, given if body.role == "call" else [])
        outputs = run(call)
        returned = [self.by_var.get(var) for var in first.outputs]
        seeds = [mask for mask in given[len(first.params) :] if mask is not None]
        if node.op == "jvp" and not seeds:
            returned += returned
        elif node.op in ops.DIFFERENTIATE:
            weights = trees.arrays(call)[len(first.params) :] if node.op == "vjp" else [1]
            pairs = zip(returned, weights, strict=False)
            seeds += [mask & (weight != 0) for mask, weight in pairs if mask is not None]
            values = [] if node.op == "grad" else returned
            rest = outputs[len(values) :] if seeds else []
            returned = [*values, *(mx.full(x.shape, _any(seeds)) for x in rest)]
        self._set(node.outputs, returned)
        return outputs

    def _batched(self, visit: Visit, call: Call) -> list[mx.array]:
        """Run `vmap` with each mask beside its array, because a mask made inside cannot leave."""
        node, body = visit.node, visit.node.bodies[0]

        def paired(template: Any, variables: list[Var]) -> Any:
            pairs = zip(self.read(variables), map(self.by_var.get, variables), strict=True)
            return trees.fill(template, ((x, _or_none(mask, x)) for x, mask in pairs))

        def function(*args: Any) -> Any:
            flat = trees.arrays(args)
            self.values.update(zip(body.params, flat[::2], strict=True))
            self._set(body.params, list(flat[1::2]))
            self.run(body.nodes, visit)
            return paired(body.template, body.outputs)

        batched = transform("vmap", {"call": function}, node.options)
        flat = trees.arrays(batched(*paired(node.template, node.inputs)[0]))
        self._set(node.outputs, list(flat[1::2]))
        return flat[::2]

    def _set(self, variables: list[Var], found: Sequence[Mask | None]) -> None:
        """Set or clear masks, since each call of a compiled function uses the same `Var`s."""
        for var, mask in zip_longest(variables, found[: len(variables)]):
            if mask is None:
                self.by_var.pop(var, None)
            else:
                self.by_var[var] = mask

    def _passed_on(self, node: Node, call: Call, run: Run, outputs: list[mx.array]) -> list[Mask]:
        name, args, tainted = ops.display_name(node), call[0], list(self._operands.values())
        if name == "where" and len(args) == 3:
            condition, x, y = map(self._mask, args)
            return [condition | mx.where(args[0], x, y)]
        if name in ops.MASKING and len(args) == 2:
            (x, y), (in_x, in_y) = args, map(self._mask, args)
            return [(in_x & (in_y | (y != 0))) | (in_y & (x != 0))]
        if name in _ELEMENTWISE:
            return [mx.stack(mx.broadcast_arrays(*tainted)).any(axis=0)] * len(outputs)
        if node.op == "fast.cross_entropy":
            return [self._mask(args[0]).any(axis=-1) | self._mask(args[1])]
        if name in _REDUCTIONS:
            named = indexing.by_name("a axis keepdims", call)
            keywords = {key: named[key][1] for key in ("axis", "keepdims") if key in named}
            return [mx.any(tainted[0], **keywords)]
        if name in _LINEAR:
            return [self._in_a_product(node, call, run)]
        indices = [limit.indices for limit in indexing.limits(node.op, call)]
        if any(id(index) in self._operands for index in indices):
            return [self._with_other_indices(node, call, run, indices)] * len(outputs)
        if name in ops.MOVES and name != "view":
            return self._moved(node, call, run, indices)
        return self._as_nan(call, run, outputs) or [_any(tainted)] * len(outputs)

    def _in_a_product(self, node: Node, call: Call, run: Run) -> Mask:
        """Return the sums with a term that is tainted, and has no factor of 0."""
        arrays = trees.arrays(call)
        counting = [((x != 0) | self._mask(x)).astype(mx.float32) for x in arrays]
        clean = [x * ~self._mask(array) for x, array in zip(counting, arrays, strict=True)]
        every, untainted = (run(trees.fill(node.template, some))[0] for some in (counting, clean))
        return every != untainted

    def _moved(self, node: Node, call: Call, run: Run, indices: list[Any]) -> list[Mask]:
        """Return the masks of the outputs, by running the op on those of its operands."""
        assigns = node.op == "array.__setitem__"  # the mask in `x[mask] = value` only selects
        operands = [
            x if id(x) in map(id, indices) or (assigns and path[:2] == (0, 1)) else self._mask(x)
            for path, x in trees.with_paths(call)
        ]
        args, kwargs = trees.fill(node.template, operands)
        if assigns and isinstance(args[2], int | float):
            args = (*args[:2], False)
        return [mask.astype(mx.bool_) for mask in run((args, kwargs))]

    def _with_other_indices(self, node: Node, call: Call, run: Run, indices: list[Any]) -> Mask:
        """Return what changes with the tainted indices. What is added with weight 0 does not."""
        source, *others = trees.arrays(call)
        is_gather = ops.display_name(node) in ops.GATHERS
        if not is_gather and node.op not in ("array.at.add", "array.at.subtract"):
            return _any(list(self._operands.values()))

        def given(first: mx.array, index: int) -> mx.array:
            rest = [
                mx.where(self._mask(x), index, x)
                if id(x) in map(id, indices)
                else (x != 0) | self._mask(x)
                for x in others
            ]
            return run(trees.fill(node.template, [first, *rest]))[0]

        places = mx.arange(source.size).reshape(source.shape)
        changed = given(places, 0) != given(places, 1)
        return changed | given(self._mask(source), 0) if is_gather else changed.any()

    def _as_nan(self, call: Call, run: Run, outputs: list[mx.array]) -> list[Mask] | None:
        """Ask an op on floats what depends on the tainted elements, by making them NaN."""
        tainted = [x for x in trees.arrays(call) if id(x) in self._operands]
        if not all(map(masks.is_float, tainted + outputs)):
            return None
        poisoned = {id(x): mx.where(self._mask(x), mx.nan, x) for x in tainted}
        given = run(trees.map_arrays(lambda x: poisoned.get(id(x), x), call))
        return [masks.nan(x) | (x != y) for x, y in zip(given, outputs, strict=True)]

    def _mask(self, item: object) -> Mask:
        return _or_none(self._operands.get(id(item)), item)


def _or_none(mask: Mask | None, item: object) -> Mask:
    return mx.zeros(getattr(item, "shape", ()), mx.bool_) if mask is None else mask


def _any(some: list[Mask]) -> Mask:
    return mx.stack([mask.any() for mask in some]).any()


def _made_of(start: Start, operand: mx.array, output: mx.array) -> Mask:
    """Return the elements of an output that depend on the swallowed ones."""
    node, mask, axis = start.visit.node, start.mask, start.axis
    if mask is None or mask.shape != operand.shape:  # under `vmap`, which has taken an axis
        mask = mx.where(masks.nan(operand).any(), masks.nan(operand), masks.bad(operand))
    if swallowers.is_only_on_a_gpu(node):  # its output has other axes than this operand
        return mask.any()
    if start.slots != "all":
        mask, axis = (mask.reshape(-1), -1) if axis is None else (mask, axis)
        count, slot = mask.sum(axis, keepdims=True), mx.ones(mask.shape).cumsum(axis)
        is_last = slot > mask.shape[axis] - count
        return is_last if start.slots == "last" else (slot == 1) & (count > 0)
    if swallowers.works_along_an_axis(node):
        mask = mask.any(axis=axis, keepdims=True)
    if mask.size == output.size:
        return mask.reshape(output.shape)
    sizes = zip(mask.shape, output.shape, strict=False)
    fits = mask.ndim == output.ndim and all(n in (1, size) for n, size in sizes)
    return mask if fits else mask.any()

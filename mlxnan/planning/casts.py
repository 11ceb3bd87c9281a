"""Works out where to cast, so that chosen ops run in float32 and few others do. It runs no op.

MLX promotes: an op with one float32 operand is float32, and so is all that follows. A plan can cast
only where a value leaves or enters a module. So float32 is begun as late as possible before each
op that needs it, and ended at the first boundary at which it is no longer needed.
"""

import heapq
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from mlxnan.core.precision_plan import (
    FLOAT32,
    INPUTS_BACK,
    OUTPUTS_BACK,
    OUTPUTS_UP,
    Cast,
    Name,
    Plan,
    in_any_layer,
)
from mlxnan.graph import ops
from mlxnan.planning.flow import OPTIMIZER, OUTSIDE, Flow, Key, Op, Value


@lru_cache(maxsize=1 << 16)
def _crossed(source: Name, target: Name) -> tuple[list[Name], list[Name]]:
    """Return the modules that a value leaves, and those that it then enters, in that order."""
    shared = 0
    while shared < min(len(source), len(target)) and source[shared] == target[shared]:
        shared += 1
    leaving = [source[:end] for end in range(len(source), shared, -1)]
    return leaving, [target[:end] for end in range(shared + 1, len(target) + 1)]


@dataclass
class Dtypes:
    """Follows float32 through a flow, one op at a time, under casts that may be added meanwhile."""

    casts: set[Cast]
    wide_ops: set[Op] = field(default_factory=set)
    _wide: set[Value] = field(default_factory=set)

    @staticmethod
    def under(plan: Plan, flow: Flow) -> "Dtypes":
        """Return which ops of a flow a plan moves to float32."""
        dtypes = Dtypes(set(plan.casts))
        if plan.optimizer:
            dtypes.casts |= {Cast(FLOAT32, OPTIMIZER), Cast(OUTPUTS_BACK, OPTIMIZER)}
        for op in flow.ops:
            dtypes.advance(op)
        return dtypes

    def is_kept(self, module: Name) -> bool:
        """Return whether a module is kept in float32, by itself or as part of another."""
        return any((FLOAT32, name) in self.casts for name in _crossed(OUTSIDE, module)[1])

    def is_wide(self, value: Value) -> bool:
        """Return whether a value is float32 as it is made, because of the plan."""
        is_kept = value.is_weight and self.is_kept(value.module)
        return is_kept or value.arrives_wide or value in self._wide

    def on_the_way(self, value: Value, op: Op) -> tuple[bool, bool]:
        """Return whether a value reaches an op as float32, and whether it was cast back first."""
        is_wide, was_cast_back = self.is_wide(value), False
        leaving, entering = _crossed(value.module, op.module)
        for module in () if value.is_weight else leaving:
            is_wide |= value.is_half and (OUTPUTS_UP, module) in self.casts
            if (OUTPUTS_BACK, module) in self.casts:
                is_wide, was_cast_back = False, True
        if not value.is_weight and any((INPUTS_BACK, m) in self.casts for m in entering):
            is_wide, was_cast_back = False, True
        return is_wide, was_cast_back

    def advance(self, op: Op) -> None:
        """Decide the next op."""
        if self.is_kept(op.module) or any(self.on_the_way(v, op)[0] for v in op.inputs):
            self.wide_ops.add(op)
            self._wide.update(value for value in op.outputs if value.is_float)


def casts_for(flow: Flow, large: Collection[Key], start: Plan, exact: Collection[Name]) -> Plan:
    """Return `start` with the casts that some ops need.

    `large` has the keys of ops whose values need float32's range. The ops of the modules in `exact`
    need its precision, but their outputs may be cast back.
    """
    return _Placement(flow, start).place(large, exact)


class _Placement:
    def __init__(self, flow: Flow, start: Plan) -> None:
        self._flow, self._start = flow, start
        self._dtypes = Dtypes.under(start, Flow())
        self._modules = flow.modules()
        self._parents = flow.parents()
        self._large: set[Value] = set()
        self._provided: set[Value] = set()  # float32 already, for an op that needs it
        self._required: set[tuple[Value, Op]] = set()  # what must arrive at an op as float32

    def place(self, large: Collection[Key], exact: Collection[Name]) -> Plan:
        for op in self._flow.ops:
            for values in (self._large, self._provided):
                values.update(value for value in op.inputs if value.arrives_wide)
                if op.only_moves and not values.isdisjoint(op.inputs):
                    values.update(op.outputs)
            if op.key in large:
                self._large.update(op.outputs)
            # An op that is not half counts too: a cast back before it would narrow a gradient.
            if op.module in exact or (op.is_half and op.key in large):
                given = [value for value in op.inputs if value in self._provided]
                self._required.update((value, op) for value in given)
                if op.is_half and not op.only_moves and (given or self._begin_before(op)):
                    self._provided.update(op.outputs)
        self._end_early()
        casts = {cast for cast in self._dtypes.casts if cast.name != OPTIMIZER}
        # A weight that is stored as float32 is not cast in every call.
        casts |= {
            Cast(FLOAT32, op.module)
            for op in self._dtypes.wide_ops
            if op.is_product and op.is_half and op.module not in self._parents
            if any(value.is_weight for value in self._behind_moves(op))
            if not self._dtypes.is_kept(op.module)
        }
        optimizer = self._dtypes.is_kept(OPTIMIZER)
        return self._start | Plan(casts=frozenset(casts), optimizer=optimizer)

    def _behind_moves(self, op: Op) -> Iterator[Value]:
        for value in op.inputs:
            yield value
            if value.producer is not None and self._flow.ops[value.producer].only_moves:
                yield from self._flow.ops[value.producer].inputs

    def _begin_before(self, op: Op) -> bool:
        """Make an op float32 from an earlier module's output, or else with its own module.

        Returns False if neither is possible, as for an op outside all modules that prepares data.
        """
        if self._dtypes.is_kept(op.module):
            return True
        if op.module == OUTSIDE or op.module in self._parents:
            if op.name in ops.CASTS and self._widen_all_sources(op):
                return True
            if path := self._path_from_a_module(op):
                self._required.update(path)
                self._dtypes.casts.add(Cast(OUTPUTS_UP, path[0][0].module))
                return True
        if op.module != OUTSIDE:
            self._dtypes.casts.add(Cast(FLOAT32, op.module))
        return op.module != OUTSIDE

    def _widen_all_sources(self, cast: Op) -> bool:
        """Widen each module output that a cast is computed from, and return whether there is one.

        The program may take the cast's dtype from any of them, as in `(x + y).astype(x.dtype)`.
        """
        readers, seen, has_source = [cast], set[Value](), False
        for reader in readers:
            for value in reader.inputs:
                if not value.is_float or value.is_weight or value.producer is None:
                    continue
                maker = self._flow.ops[value.producer]
                is_output = value.is_half and bool(_crossed(value.module, reader.module)[0])
                self._required.add((value, reader))
                if value in self._provided:
                    has_source = True
                elif is_output and maker.module != OPTIMIZER:
                    has_source = True
                    self._dtypes.casts.add(Cast(OUTPUTS_UP, value.module))
                elif value not in seen and not maker.is_product:
                    seen.add(value)
                    readers.append(maker)
        return has_source

    def _path_from_a_module(self, goal: Op) -> list[tuple[Value, Op]]:
        """Return the way to an op from a module's output, with the fewest products on it."""
        queue: list[tuple[int, int, list[tuple[Value, Op]]]] = []
        seen: set[int] = set()

        def look_behind(op: Op, products: int, path: list[tuple[Value, Op]]) -> None:
            for value in op.inputs:
                if value.is_float and value.producer is not None and value.producer not in seen:
                    seen.add(value.producer)
                    heapq.heappush(queue, (products, -value.producer, [(value, op), *path]))

        look_behind(goal, 0, [])
        while queue:
            products, position, path = heapq.heappop(queue)
            (value, reader), maker = path[0], self._flow.ops[-position]
            if value.is_weight or maker.module == OPTIMIZER:
                continue
            if value.is_half and _crossed(value.module, reader.module)[0]:
                return path
            if not (maker.name in ops.CASTS and maker.is_half):  # which may end float32 again
                look_behind(maker, products + maker.is_product, path)
        return []

    def _end_early(self) -> None:
        barred = self._barred()
        for op in self._flow.ops:
            if not self._dtypes.is_kept(op.module):
                wide = [v for v in op.inputs if self._dtypes.on_the_way(v, op)[0]]
                ends = [next(self._casts_back(value, op, barred), None) for value in wide]
                if None not in ends:  # or else the op is float32 anyway
                    self._dtypes.casts.update(filter(None, ends))
            self._dtypes.advance(op)

    def _casts_back(self, value: Value, op: Op, barred: set[Cast]) -> Iterator[Cast]:
        possible = _boundaries(value, op)
        return (cast for cast in possible if cast.name in self._modules and cast not in barred)

    def _barred(self) -> set[Cast]:
        """Return the casts back that would also catch a value which has to stay float32."""
        barred = {Cast(INPUTS_BACK, OPTIMIZER)}
        for op in self._flow.ops:
            for value in op.inputs:
                is_needed = value in self._large or (value, op) in self._required
                if is_needed or value.dtype == "float32":
                    barred.update(_boundaries(value, op))
        return barred


def _boundaries(value: Value, op: Op) -> Iterator[Cast]:
    """Yield each cast back that would catch a value on its way to an op, earliest first."""
    if not value.is_weight:
        leaving, entering = _crossed(value.module, op.module)
        yield from (Cast(OUTPUTS_BACK, module) for module in leaving)
        yield from (Cast(INPUTS_BACK, module) for module in entering)


def shortened(plan: Plan, modules: Collection[Name]) -> Plan:
    """Return the plan with `*` for a layer's number, where all layers get the same change."""
    alike: dict[Name, set[Name]] = {}
    for name in modules:
        alike.setdefault(in_any_layer(name), set()).add(name)
    casts = set()
    for kind, name in plan.casts:
        layers = alike.get(in_any_layer(name), set())
        # A list of unlike modules, as in `nn.Sequential`, may have more than were seen to run.
        is_whole = len(layers) > 2 and not name[-1].isdigit()
        is_whole &= all((kind, layer) in plan.casts for layer in layers)
        casts.add(Cast(kind, in_any_layer(name) if is_whole else name))
    return Plan(plan.dtype, frozenset(casts), plan.masks, plan.optimizer)

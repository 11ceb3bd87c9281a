"""Finds in a graph the chains of ops that update an array, and tells what kind each is."""

from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx

from mlxnan.checks.dtypes import NARROW
from mlxnan.graph import ops
from mlxnan.graph.nodes import Var
from mlxnan.graph.walk import Visit
from mlxnan.verify.flow import Flow, Source

_ADDS = ("add", "subtract")
_SCALINGS = ("astype", "multiply", "divide")

Link = tuple[Visit, int]  # an op, and the position of the operand that it carries on


@dataclass(frozen=True)
class Update:
    """The ops from an array's last value to its next. At most one of them adds."""

    old: Source
    chain: tuple[Link, ...]

    @property
    def end(self) -> Visit:
        return self.chain[-1][0]

    @property
    def side(self) -> int:
        """The position of the old value among the operands of the addition."""
        return next((at for visit, at in self.chain if ops.display_name(visit.node) in _ADDS), 0)


@dataclass(frozen=True)
class Mix:
    """How an update scales the old value and a target. It averages if the factors add up to 1."""

    kept: tuple[Link, ...]
    taken: tuple[Link, ...]
    is_of_the_gap: bool  # `old + rate * (target - old)`, in which they always do


class Chains:
    """Finds the updates in a graph."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow

    def is_end(self, visit: Visit) -> bool:
        """Return whether an op rounds a sum to a narrow float: an addition, or a cast."""
        node, name = visit.node, self.flow.names[visit]
        if node.outputs[0].dtype not in NARROW or not node.inputs:
            return False
        is_rounding = name == "astype" and node.inputs[0].dtype == mx.float32
        return (name in _ADDS or is_rounding) and not visit.site.allowed

    def is_a_decay(self, visit: Visit) -> bool:
        """Return whether an op that carries a narrow float on also scales it."""
        is_narrow = visit.node.outputs[0].dtype in NARROW and not visit.site.allowed
        return is_narrow and self.flow.names[visit] in ("multiply", "divide")

    def carried_from(self, source: Source) -> tuple[Source, tuple[Link, ...]]:
        """Follow a value back through casts, clips and scalings, and return them too."""
        chain: tuple[Link, ...] = ()
        while isinstance(source, Visit) and not self.is_end(source):
            if self.flow.names[source] not in ops.CARRY_A_STATE or not (at := _whole(source)):
                break
            # A scalar that is scaled by a scalar array could be either of them.
            if len(at) > 1 and source.node.outputs[0].shape:
                break
            chain = (source, at[0]), *chain
            source = self.flow.sources[source][at[0]]
        return source, chain

    def updates_ending_at(self, end: Visit) -> Iterator[Update]:
        """Yield an update for each operand of the addition that may be the old value."""
        add: Source = end
        tail: tuple[Link, ...] = ()
        if self.flow.names[end] == "astype":
            add, tail = self.carried_from(self.flow.sources[end][0])
            tail = (*tail, (end, 0))
        if isinstance(add, Visit) and self.flow.names[add] in _ADDS:
            for at in _whole(add):
                old, head = self.carried_from(self.flow.sources[add][at])
                yield Update(old, (*head, (add, at), *tail))

    def _increments(self, update: Update) -> list[Source]:
        adds = [link for link in update.chain if self.flow.names[link[0]] in _ADDS]
        return [x for add, at in adds for i, x in enumerate(self.flow.sources[add]) if i != at]

    def adds_a_gradient(self, update: Update) -> bool:
        """Return whether what an update adds is computed from a gradient."""
        starts = [None, *(var for var, held in self.flow.graph.inputs.items() if held.is_gradient)]
        return not {*starts, *self.flow.after(starts)}.isdisjoint(self._increments(update))

    def is_a_total(self, update: Update) -> bool:
        """Return whether an update adds something that is independent of the array, and no more."""
        if any(self.flow.names[visit] not in (*_ADDS, "astype") for visit, _ in update.chain):
            return False
        return set(self.flow.after([update.old])).isdisjoint(self._increments(update))

    def mix_in(self, update: Update) -> Mix | None:
        """Return how an update mixes in another state, such as weights, if it does."""
        if not (increments := self._increments(update)):
            return None
        old, _ = self._unscaled(update.old)
        target, taken = self._unscaled(increments[0])
        is_of_the_gap = False
        if isinstance(target, Visit) and self.flow.names[target] == "subtract":
            sides = [self._unscaled(side)[0] for side in self.flow.sources[target]]
            if is_of_the_gap := len(sides) == 2 and old in sides:
                target = sides[1 - sides.index(old)]
        # This leaves out Adam's second moment. It too loses its decay, and training bears that.
        if isinstance(target, Var):
            is_a_state = not self.flow.graph.inputs[target].is_gradient
        else:
            is_a_state = target is not None and self.flow.names[target] in _ADDS
        kept = tuple(link for link in update.chain if self.flow.names[link[0]] not in _ADDS)
        return Mix(kept, taken, is_of_the_gap) if is_a_state else None

    def _unscaled(self, source: Source) -> tuple[Source, tuple[Link, ...]]:
        """Follow a value back through all casts and scalings by a number, and return them too."""
        chain: tuple[Link, ...] = ()
        while isinstance(source, Visit) and self.flow.names[source] in _SCALINGS:
            inputs, at = source.node.inputs, _whole(source)
            if not at or any(var.shape for i, var in enumerate(inputs) if i != at[0]):
                break
            chain = (source, at[0]), *chain
            source = self.flow.sources[source][at[0]]
        return source, chain

    def is_compensated(self, update: Update) -> bool:
        """Return whether the program works out what was lost, as a Kahan sum does."""
        flow, shape = self.flow, update.end.node.outputs[0].shape

        def is_a_sum(visit: Visit) -> bool:
            return flow.names[visit] in _ADDS and visit.node.outputs[0].shape == shape

        def is_a_cast(visit: Visit) -> bool:
            return flow.names[visit] == "astype"

        earlier = [update.old, *(visit for visit, _ in update.chain[:-1])]
        from_old = flow.after(earlier, lambda visit: visit != update.end and is_a_cast(visit))
        changes = set(filter(is_a_sum, flow.after([update.end], is_a_cast))).intersection(from_old)
        if flow.names[update.end] == "astype":  # the difference from the wide sum is what was lost
            return any(not set(flow.sources[visit]).isdisjoint(earlier[-1:]) for visit in changes)
        return any(map(is_a_sum, flow.after(changes, is_a_cast)))


def _whole(visit: Visit) -> list[int]:
    """Return the positions of the operands that have the shape of the output."""
    shape = visit.node.outputs[0].shape
    return [i for i, var in enumerate(visit.node.inputs) if var.shape == shape]

"""The places where non-finite values start, and what kind of start each is."""

import copy
import enum
import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.diagnose import knowledge, masks
from mlxnan.diagnose.masks import Mask, Masks
from mlxnan.diagnose.names import Names
from mlxnan.diagnose.observation import Observation
from mlxnan.diagnose.spread import Spread, Spreader
from mlxnan.diagnose.story import Story
from mlxnan.graph import collectives, trees
from mlxnan.graph.nodes import Graph, Input, Node, Site, Var


class Kind(enum.Enum):
    MEANT = "made inside `allow`"
    WRITTEN = "an Inf that the program wrote; never an origin"
    QUIET = "an Inf that does no harm until it becomes NaN or reaches a loss or a gradient"
    DATA = "in data; does no harm until something is computed from it"
    FAULT = "anything else"


@dataclass(frozen=True, eq=False)
class Mark:
    """Where some elements of an evaluated array came from. Later windows start from it."""

    kind: Kind
    mask: Mask
    story: Story


@dataclass(frozen=True, eq=False)
class Birth:
    """Elements of one signal that are non-finite for no reason earlier in this graph."""

    signal: int
    mask: Mask
    kind: Kind
    story: Story | None = None  # from the mark, if an earlier window made them
    from_written: bool = False  # they are NaN that this op made of a written Inf


def sources(births: Iterable[Birth]) -> Masks:
    return masks.merge(*({birth.signal: birth.mask} for birth in births))


class Analysis:
    """The births behind some values, in the order they happened, and what each one reaches."""

    def __init__(self, graph: Graph, wanted: list[Var]) -> None:
        self.seen = Observation(graph, wanted)
        self.names = Names(graph)
        self.spreader = Spreader(self.seen)
        found = [b for i, mask in self.spreader.born.items() for b in self._classify(i, mask)]
        self.births = [birth for birth in found if masks.count(birth.mask)]
        # A written Inf is part of the program, and stays in every replay.
        self.written = masks.nonempty(
            {
                i: mask & masks.inf(self.seen.values[i])
                for i, mask in sources(self.of_kind(Kind.WRITTEN, Kind.MEANT)).items()
            }
        )
        self._add_conversions()
        self.births.sort(key=self._time)

    def of_kind(self, *kinds: Kind) -> list[Birth]:
        return [birth for birth in self.births if birth.kind in kinds]

    @property
    def suspects(self) -> list[Birth]:
        return self.of_kind(Kind.QUIET, Kind.DATA, Kind.FAULT)

    def spread(
        self, births: Iterable[Birth], barriers: Masks | None = None, keep: Container[int] = ()
    ) -> Spread:
        """What these births reach, when all others are healed. See `Spread` for `keep`."""
        return self.spreader.spread(masks.merge(self.written, sources(births)), barriers, keep=keep)

    @cached_property
    def baseline(self) -> Spread:
        """What the written Infs reach by themselves."""
        return self.spread([], keep=self.seen.bad)

    def reached(self, spread: Spread, signal: int) -> Mask:
        """The elements that are as bad as observed, and not just for a written Inf."""
        value, now = self.seen.values[signal], spread[signal]
        infinite = masks.bad(now) & masks.inf(value)
        if self.written:
            infinite &= ~masks.bad(self.baseline[signal])
        return masks.nan(now) | infinite

    def without_birth(self, signal: int) -> "Analysis":
        """As if the op of this signal made nothing non-finite by itself."""
        other = copy.copy(self)
        vars(other).pop("baseline", None)
        other.spreader = self.spreader.without_birth(signal)
        other.births = [birth for birth in self.births if birth.signal != signal]
        return other

    def site(self, i: int) -> Site:
        signal = self.seen.signals[i]
        return signal.visit.site if signal.visit else self.seen.graph.inputs[signal.var].site

    def _add_conversions(self) -> None:
        converted = self.spreader.conversions(self.written)
        for i, mask in converted.items():
            kind = Kind.MEANT if self.site(i).allowed else Kind.FAULT
            self.births.append(Birth(i, mask, kind, from_written=True))
        self.spreader.born = masks.merge(self.spreader.born, converted)
        if any(self.site(i).allowed for i in self.seen.bad if self.seen.signals[i].visit):
            every_inf = masks.merge(self.written, sources(self.suspects))
            meant = {
                i: mask
                for i, mask in self.spreader.conversions(every_inf).items()
                if self.site(i).allowed
            }
            self.births += [Birth(i, mask, Kind.MEANT) for i, mask in meant.items()]
            self.spreader.born = masks.merge(self.spreader.born, meant)

    def _time(self, birth: Birth) -> tuple[int, int]:
        if birth.story is not None:
            return 0, birth.story.time
        if self.seen.signals[birth.signal].side == "input":
            return 1, self.seen.first_reader(birth.signal)
        return 2, birth.signal

    def _classify(self, i: int, mask: Mask) -> Iterator[Birth]:
        signal, value = self.seen.signals[i], self.seen.values[i]
        if signal.visit is None:
            held = self.seen.graph.inputs[signal.var]
            for mark in held.marks:
                yield Birth(i, mask & mark.mask, mark.kind, mark.story)
                mask = mask & ~mark.mask
            kinds = _of_input(held, value, signal.var in self.names.weights)
        elif signal.derivative or not signal.is_computed:
            kinds = Kind.FAULT, Kind.FAULT, Kind.FAULT
        else:
            kinds = _of_op(signal.visit.node, value)
        if self.site(i).allowed:
            kinds = Kind.MEANT, Kind.MEANT, Kind.MEANT
        negative = masks.inf(value) & (mx.real(value) < 0)
        parts = masks.nan(value), masks.inf(value) & ~negative, negative
        for kind in dict.fromkeys(kinds):
            of_kind = [part for part, its in zip(parts, kinds, strict=True) if its is kind]
            yield Birth(i, mask & mx.stack(of_kind).any(axis=0), kind)


Kinds = tuple[Kind, Kind, Kind]  # of NaN, of +inf and of -inf


def _of_input(held: Input, value: mx.array, is_weight: bool) -> Kinds:
    if held.source in ("unseen", "dropped"):
        return Kind.FAULT, Kind.FAULT, Kind.QUIET
    if (held.source == "file" or is_weight) and not _looks_like_a_mask(value):
        return Kind.DATA, Kind.DATA, Kind.DATA
    return _of_data(value)


def _of_data(value: mx.array) -> Kinds:
    """Programs write -inf among other numbers all the time. Among data, +inf may be either."""
    return Kind.DATA, Kind.WRITTEN if _looks_like_a_mask(value) else Kind.QUIET, Kind.WRITTEN


def _looks_like_a_mask(value: mx.array) -> bool:
    """Are its finite values, if it has any, all the same?"""
    finite, real = ~masks.bad(value), mx.real(value)
    return bool(mx.where(finite, real, -mx.inf).max() <= mx.where(finite, real, mx.inf).min())


def _of_op(node: Node, value: mx.array) -> Kinds:
    name = knowledge.name(node)
    nan = Kind.DATA if name in knowledge.MOVES else Kind.FAULT
    if _writes_inf(node):
        return (
            _of_data(value) if name in ("array", "asarray") else (nan, Kind.WRITTEN, Kind.WRITTEN)
        )
    if name in collectives.NAMES and name not in collectives.SUMS:
        return nan, Kind.QUIET, Kind.QUIET  # its sender judges an Inf, which may be a mask
    if _gives_quiet_inf(node):
        return nan, Kind.FAULT, Kind.QUIET
    return nan, Kind.FAULT, Kind.FAULT


def _writes_inf(node: Node) -> bool:
    constants = trees.leaves(node.template)
    return any(map(_holds_inf, constants)) or knowledge.name(node) in knowledge.RUNNING_BESTS


def _gives_quiet_inf(node: Node) -> bool:
    name = knowledge.name(node)
    return name in knowledge.LOGARITHMS or name in collectives.NAMES or node.op == "opaque"


def may_write_inf(node: Node) -> bool:
    """Can it start an Inf that is no fault?"""
    return _writes_inf(node) or _gives_quiet_inf(node)


def _holds_inf(constant: Any) -> bool:
    if isinstance(constant, (np.ndarray, np.generic)):
        return constant.dtype.kind in "fc" and bool(np.isinf(constant).any())
    return isinstance(constant, float) and math.isinf(constant)

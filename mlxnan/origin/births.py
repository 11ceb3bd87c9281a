"""The places where non-finite values start, and what kind of start each is."""

import copy
import math
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.checks.masks import Mask, Masks
from mlxnan.core.source import Origin
from mlxnan.graph import collectives, ops, trees
from mlxnan.graph.names import Names
from mlxnan.graph.nodes import BirthKind, Graph, Input, Node, Site, Var
from mlxnan.origin import gradient_overflow
from mlxnan.origin.mask_overflow import MaskedElements, constants
from mlxnan.origin.propagation import Propagation, Propagator
from mlxnan.replay.tapped_run import TappedRun, op_name


@dataclass(frozen=True, eq=False)
class Birth:
    """Elements of one tap that are non-finite for no reason earlier in this graph."""

    tap: int
    mask: Mask
    kind: BirthKind
    earlier_origin: Origin | None = None  # if an earlier evaluation made them
    from_written: bool = False  # they are NaN that this op made of a written Inf


def sources(births: Iterable[Birth]) -> Masks:
    """Return the elements of some births, by tap."""
    return masks.merge(*({birth.tap: birth.mask} for birth in births))


class BirthAnalysis:
    """The births behind some values, in the order they happened, and what each one reaches."""

    def __init__(self, graph: Graph, wanted: list[Var], tapped: TappedRun | None = None) -> None:
        """`tapped` is the replay of the graph, if there has been one."""
        self.tapped = tapped or TappedRun(graph, wanted, with_losses=True)
        self.names = Names(graph)
        self.propagator = Propagator(self.tapped)
        found = [b for i, mask in self.propagator.born.items() for b in self._classify(i, mask)]
        self.births = list(masks.nonempty({b: b.mask for b in self._with_exemptions(found)}))
        # A written Inf is part of the program, and stays in every replay.
        written = sources(self.of_kind(BirthKind.WRITTEN, BirthKind.ALLOWED))
        infs = {i: mask & masks.inf(self.tapped.values.marks(i)) for i, mask in written.items()}
        self.written = masks.nonempty(infs)
        self._add_conversions()
        self.births.sort(key=self._time)

    def of_kind(self, *kinds: BirthKind) -> list[Birth]:
        """Return the births of the given kinds."""
        return [birth for birth in self.births if birth.kind in kinds]

    @property
    def candidates(self) -> list[Birth]:
        """The births that can be an origin."""
        return [b for b in self.births if b.kind not in (BirthKind.WRITTEN, BirthKind.ALLOWED)]

    def propagate(
        self, births: Iterable[Birth], barriers: Masks | None = None, keep: Container[int] = ()
    ) -> Propagation:
        """Return what these births and the written Infs reach, when all others are healed."""
        tainted = masks.merge(self.written, sources(births))
        return self.propagator.propagate(tainted, barriers, keep=keep)

    @cached_property
    def baseline(self) -> Propagation:
        """What the written Infs reach by themselves."""
        return self.propagate([], keep=self.tapped.bad)

    def reached(self, propagation: Propagation, tap: int) -> Mask:
        """Return the elements that are as bad as observed, and not just for a written Inf."""
        value, now = self.tapped.values.marks(tap), propagation[tap]
        infinite = masks.bad(now) & masks.inf(value)
        if self.written:
            infinite &= ~masks.bad(self.baseline[tap])
        return masks.nan(now) | infinite

    def without_birth(self, tap: int) -> "BirthAnalysis":
        """Return the analysis as if the op of this tap made nothing non-finite by itself."""
        other = copy.copy(self)
        vars(other).pop("baseline", None)
        other.propagator = self.propagator.without_birth(tap)
        other.births = [birth for birth in self.births if birth.tap != tap]
        return other

    def site(self, i: int) -> Site:
        """Return where in the program a tap's array was made or used."""
        tap = self.tapped.taps[i]
        return tap.visit.site if tap.visit else self.tapped.graph.inputs[tap.var].site

    def _with_exemptions(self, births: list[Birth]) -> Iterator[Birth]:
        """Yield the births, with the overflows of masks and of gradients split off the faults."""
        tapped, masked = self.tapped, MaskedElements(self.tapped)
        own = [b for b in births if b.kind is BirthKind.FAULT and b.earlier_origin is None]
        overflows = gradient_overflow.among(tapped, masks.nonempty(sources(own))) if own else {}
        for birth in births:
            i, mask = birth.tap, birth.mask
            if birth in own and i in overflows:
                yield Birth(i, mask & overflows[i], BirthKind.GRADIENT_OVERFLOW)
                mask = mask & ~overflows[i]
            elif birth in own and tapped.taps[i].visit and i in tapped.with_inf:
                yield Birth(i, mask & masked.of(i), BirthKind.BENIGN_INF)
                mask = mask & ~masked.of(i)
            yield replace(birth, mask=mask)

    def _goes_into(self, i: int, names: Container[str]) -> bool:
        """Return whether one of these ops gives a bad value that may come from the tap."""
        reached = (self.tapped.taps[j] for j in self.tapped.descendants([i], self.tapped.bad))
        return any(tap.is_computed and op_name(tap) in names for tap in reached)

    def _of_input(self, i: int, given: Input) -> "Kinds":
        """Classify an input. A mask is only ever added or compared, and never multiplied."""
        var, value = self.tapped.taps[i].var, self.tapped.values[i]
        if given.source in ("unseen", "dropped"):
            return BirthKind.FAULT, BirthKind.FAULT, BirthKind.BENIGN_INF
        if (given.source == "file" or var in self.names.weights) and not _looks_like_a_mask(value):
            is_corrupt = self._goes_into(i, _MULTIPLY_WEIGHTS)
            negative = BirthKind.DATA if is_corrupt else BirthKind.BENIGN_INF
            return BirthKind.DATA, BirthKind.DATA, negative
        nan, positive, negative = _of_data(value)
        if positive is BirthKind.BENIGN_INF and self._goes_into(i, ops.PRODUCTS | ops.SUMS):
            positive = BirthKind.DATA
        return nan, positive, negative

    def _add_conversions(self) -> None:
        """Add the places where a written Inf becomes NaN, and where any Inf does inside `allow`."""
        converted = self.propagator.conversions(self.written)
        for i, mask in converted.items():
            kind = BirthKind.ALLOWED if self.site(i).allowed else BirthKind.FAULT
            self.births.append(Birth(i, mask, kind, from_written=True))
        self.propagator.born = masks.merge(self.propagator.born, converted)
        if any(self.site(i).allowed for i in self.tapped.bad if self.tapped.taps[i].visit):
            every_inf = masks.merge(self.written, sources(self.candidates))
            converted = self.propagator.conversions(every_inf)
            allowed = {i: mask for i, mask in converted.items() if self.site(i).allowed}
            self.births += [Birth(i, mask, BirthKind.ALLOWED) for i, mask in allowed.items()]
            self.propagator.born = masks.merge(self.propagator.born, allowed)

    def _time(self, birth: Birth) -> tuple[int, int]:
        if birth.earlier_origin is not None:
            return 0, birth.earlier_origin.time
        if self.tapped.taps[birth.tap].side == "input":
            return 1, self.tapped.first_reader(birth.tap)
        return 2, birth.tap

    def _classify(self, i: int, mask: Mask) -> Iterator[Birth]:
        tap, value = self.tapped.taps[i], self.tapped.values.marks(i)
        if tap.visit is None:
            given = self.tapped.graph.inputs[tap.var]
            for part in given.provenance:
                yield Birth(i, mask & part.mask, part.kind, part.origin)
                mask = mask & ~part.mask
            kinds = self._of_input(i, given)
        elif tap.derivative or not tap.is_computed:
            kinds = BirthKind.FAULT, BirthKind.FAULT, BirthKind.FAULT
        else:
            kinds = _of_op(tap.visit.node, lambda: self.tapped.values[i])
        if self.site(i).allowed:
            kinds = BirthKind.ALLOWED, BirthKind.ALLOWED, BirthKind.ALLOWED
        negative = masks.inf(value) & (mx.real(value) < 0)
        parts = masks.nan(value), masks.inf(value) & ~negative, negative
        for kind in dict.fromkeys(kinds):
            of_kind = [each for each, its in zip(parts, kinds, strict=True) if its is kind]
            yield Birth(i, mask & reduce(mx.logical_or, of_kind), kind)


Kinds = tuple[BirthKind, BirthKind, BirthKind]  # of NaN, of +inf and of -inf
_MULTIPLY_WEIGHTS = ops.PRODUCTS | {
    *("conv1d", "conv2d", "conv3d", "conv_general", "einsum", "fast.rms_norm", "fast.layer_norm")
}


def _of_data(value: mx.array) -> Kinds:
    """Classify data. Programs write -inf among other numbers all the time, but seldom +inf."""
    positive = BirthKind.WRITTEN if _looks_like_a_mask(value) else BirthKind.BENIGN_INF
    return BirthKind.DATA, positive, BirthKind.WRITTEN


def _looks_like_a_mask(value: mx.array) -> bool:
    """Return whether its finite values, if it has any, are all the same."""
    finite, real = ~masks.bad(value), mx.real(value)
    return bool(mx.where(finite, real, -mx.inf).max() <= mx.where(finite, real, mx.inf).min())


def _of_op(node: Node, value: Callable[[], mx.array]) -> Kinds:
    name = ops.display_name(node)
    nan = BirthKind.DATA if name in ops.MOVES or name == "where" else BirthKind.FAULT
    if _writes_inf(node):
        is_data = name in ("array", "asarray")
        return _of_data(value()) if is_data else (nan, BirthKind.WRITTEN, BirthKind.WRITTEN)
    if name in collectives.NAMES and name not in collectives.SUMS:  # the sender judges an Inf
        return nan, BirthKind.BENIGN_INF, BirthKind.BENIGN_INF
    if _gives_benign_inf(node):
        return nan, BirthKind.FAULT, BirthKind.BENIGN_INF
    return nan, BirthKind.FAULT, BirthKind.FAULT


def _writes_inf(node: Node) -> bool:
    written = trees.leaves(node.template)
    return any(map(_holds_inf, written)) or ops.display_name(node) in ops.RUNNING_BESTS


def _gives_benign_inf(node: Node) -> bool:
    name = ops.display_name(node)
    return name in ops.LOGARITHMS or name in collectives.NAMES or node.op == "opaque"


def may_write_inf(node: Node) -> bool:
    """Return whether an op can start an Inf that is no fault."""
    return _writes_inf(node) or _gives_benign_inf(node) or min(constants(node), default=0) < 0


def _holds_inf(constant: Any) -> bool:
    if isinstance(constant, (np.ndarray, np.generic)):
        return constant.dtype.kind in "fc" and bool(np.isinf(constant).any())
    return isinstance(constant, float) and math.isinf(constant)

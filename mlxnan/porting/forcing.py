"""Runs the port with the reference's values put in at each module's input and output.

Each value is first checked against the one that replaces it. So a check judges only the code since
the last check, and one mistake neither hides the next nor spreads.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from mlxnan.checks.dtypes import widened
from mlxnan.porting import values
from mlxnan.porting.calls import Arguments, Call, Pairs, Trace, replaced
from mlxnan.porting.mlx_model import Edit, Hook, MlxModel, array_like, array_to_numpy, copied
from mlxnan.porting.values import RELATED, Layout, Match, Value, as_is

Side = Literal["input", "output"]
CheckKey = tuple[str, int, Side, int]


@dataclass(frozen=True, eq=False)
class Check:
    """One array at the edge of a module, in the port and in the reference."""

    call: Call
    side: Side
    slot: int  # which of the call's arrays it is. The first is the main one.
    got: Value
    expected: np.ndarray
    error: float
    owner: Call  # the innermost call that holds all the code since the last check
    previous: "Check | None"  # of the main array at the last edge

    @property
    def key(self) -> CheckKey:
        """What names this check in every run."""
        return *self.call.key, self.side, self.slot

    @property
    def place(self) -> Call:
        """The call whose code holds the array."""
        return (self.call.parent if self.side == "input" else None) or self.call

    @property
    def fits(self) -> bool:
        return self.got.data.shape == self.expected.shape


Choice = Callable[[Check], np.ndarray | None]  # None keeps the port's own value


@dataclass(frozen=True)
class Run:
    """A forced run of the model or of one module."""

    trace: Trace
    checks: dict[CheckKey, Check]  # in order
    misfits: bool  # a module with weights took or gave another shape than the reference's


@dataclass(frozen=True)
class Forcer:
    """Makes forced runs."""

    port: MlxModel
    arguments: Arguments
    pairs: Pairs
    forces_shapes: bool = False  # whether another shape fails a check, or only prevents it
    widens: bool = False  # whether the port computes in float32

    def run(
        self,
        again: Call | None = None,
        edit: Edit | None = None,
        choose: Choice = lambda check: check.expected,
        on_return: Callable[[Any], None] | None = None,
        arguments: Arguments | None = None,
    ) -> Run:
        """Run the model, or one call `again`. `choose` gives the value to go on with."""
        hook = _Forcing(self, choose, on_return)
        given = arguments or (again.arguments if again else self.arguments)
        if self.widens:
            given = replaced(copied(given), mx.array, widened)
        trace = self.port.run(given, hook, again, edit)
        return Run(trace, hook.checks, hook.misfits)


def _matches(
    got: Sequence[Value], expected: Sequence[Value], usual: dict[int, Layout], numbers: bool = False
) -> dict[int, Match]:
    """Match the arrays at one edge, by position in `got`. None of `expected` is used twice.

    After the first, those that may be masks are left out. So are single floats, unless `numbers`.
    """

    def counts(value: Value, slot: int) -> bool:
        return not slot or (numbers and value.is_number) or not value.is_mask

    found: dict[int, Match] = {}
    for slot, value in enumerate(got):
        if counts(value, slot):
            used = [each.source for each in found.values()]
            free = [x for x in expected if x not in used and counts(x, slot)]
            layout = usual.get(value.data.ndim, as_is)
            if (match := values.match(value, free, layout, reshapes=not slot)) is not None:
                found[slot] = match
    return found


@dataclass
class _Forcing(Hook):
    forcer: Forcer
    choose: Choice
    on_return: Callable[[Any], None] | None
    checks: dict[CheckKey, Check] = field(default_factory=dict)
    misfits: bool = False
    _last: Check | None = None
    _place: Call | None = None  # where the last check left off
    _usual: dict[int, Layout] = field(default_factory=dict)  # by the number of axes
    _lent: dict[Call, list[tuple[mx.array, mx.array, np.ndarray]]] = field(default_factory=dict)

    def before(self, call: Call, arguments: Arguments) -> Arguments:
        other = self.forcer.pairs.get(call.key)
        if call.parent is None or (other is not None and not call.inputs):
            self._place = call
        if other is None:
            return arguments
        if call.parent is None:  # its arguments are given, and only show the layout
            self._match(call.inputs, other.inputs)
            return arguments
        return self._force(call, "input", arguments, call.inputs, other.inputs)  # type: ignore[no-any-return]

    def after(self, call: Call, output: Any) -> Any:
        # What a module wrote into its argument, as with `x += y`, must still reach the caller.
        for own, lent, before in self._lent.pop(call, ()):
            is_written = not np.array_equal(array_to_numpy(lent), before, equal_nan=True)
            if is_written and own.ndim and lent.shape == own.shape:
                own[:] = lent
        if self.on_return is not None:
            self.on_return(call.module)
        if (other := self.forcer.pairs.get(call.key)) is None:
            return output
        return self._force(call, "output", output, call.outputs, other.outputs)

    def _match(
        self, got: list[Value], expected: list[Value], is_result: bool = False
    ) -> dict[int, Match]:
        # A number that the model returns is a loss or such, if each side has as many to pair.
        own, theirs = (sum(value.is_number for value in side) for side in (got, expected))
        found = _matches(got, expected, self._usual, numbers=is_result and own == theirs)
        if 0 in found and found[0].error < RELATED:
            self._usual[got[0].data.ndim] = found[0].layout
        return found

    def _force(
        self, call: Call, side: Side, tree: Any, got: list[Value], expected: list[Value]
    ) -> Any:
        found = self._match(got, expected, is_result=not call.path)
        errors = {slot: match.error for slot, match in found.items()}
        if any(errors.values()) and not all(value.is_float for value in got):
            ordered = _matches(values.in_order(got), values.in_order(expected), self._usual)
            errors |= {i: min(x.error, errors[i]) for i, x in ordered.items() if i in errors}
        wanted = {slot: match.expected for slot, match in found.items()}
        if 0 not in found and (misfit := self._misfit(call, side, got, expected)) is not None:
            wanted, errors = {0: misfit}, {0: math.inf}
        place = (call.parent if side == "input" else None) or call
        owner, previous = place.common_caller(self._place or place), self._last
        news: list[np.ndarray | None] = [None] * len(got)
        for slot, data in wanted.items():
            own = replace(got[slot], padding=found[slot].padding if slot in found else None)
            check = Check(call, side, slot, own, data, errors[slot], owner, previous)
            self.checks[check.key] = check
            news[slot] = self.choose(check)
            if not slot:
                self._last, self._place = check, call if side == "input" else call.parent
        rest = iter(news)

        def put_in(own: mx.array) -> mx.array:
            if (new := next(rest)) is None:
                return own
            lent = array_like(new, widened(own) if self.forcer.widens else own)
            if side == "input":
                self._lent.setdefault(call, []).append((own, lent, array_to_numpy(lent)))
            return lent

        return replaced(tree, mx.array, put_in)

    def _misfit(
        self, call: Call, side: Side, got: list[Value], expected: list[Value]
    ) -> np.ndarray | None:
        """Return the reference's main array, if another shape than that is a mistake."""
        if not got or not expected:
            return None
        if not call.path:
            return expected[0].data if side == "output" else None
        is_leaf = not self.forcer.pairs[call.key].children
        if not is_leaf or got[0].data.ndim != expected[0].data.ndim or not got[0].is_float:
            return None
        self.misfits = True
        layout = self._usual.get(got[0].data.ndim, as_is)
        return layout(expected[0].data) if self.forcer.forces_shapes else None

"""From a signal to its op, and to the signals that the op was given."""

from collections.abc import Iterator
from dataclasses import replace

from mlxnan.diagnose import knowledge
from mlxnan.diagnose.observation import Observation
from mlxnan.diagnose.taps import Signal


def op_name(signal: Signal) -> str:
    return knowledge.name(signal.visit.node) if signal.visit else "input"


def operands(seen: Observation, i: int) -> list[int]:
    """The forward operands of the op that a signal belongs to, in the order of its arguments."""
    return seen.operands.get(seen.signals[i].visit, [])


def value_of(seen: Observation, i: int) -> int | None:
    """The signal of which this one is a gradient or a tangent, or else itself."""
    signal = seen.signals[i]
    if not signal.derivative:
        return i
    value = replace(signal, derivative=())
    return next((j for j in seen.at_visit[signal.visit] if seen.signals[j] == value), None)


def unmoved(seen: Observation, i: int) -> Iterator[int]:
    """A signal, and those of which it is only a transpose, a slice or a cast, latest first."""
    while True:
        yield i
        signal, name = seen.signals[i], op_name(seen.signals[i])
        before = seen.parents[i] if signal.side == "operand" else operands(seen, i)
        is_move = signal.side == "operand" or name in knowledge.MOVES
        if signal.derivative or not is_move or not before:
            return
        i = before[0]

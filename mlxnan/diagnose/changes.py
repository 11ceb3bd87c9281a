"""An edit of the source, as a replay can try it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import mlx.core as mx

from mlxnan.graph.nodes import Var
from mlxnan.graph.replay import Hook, Visit, unchanged
from mlxnan.report.data import Frame, headline_frame

Scope = Callable[[Visit], bool]


@dataclass(frozen=True)
class Change:
    title: str
    hook: Hook = unchanged
    inputs: dict[Var, mx.array] = field(default_factory=dict)
    casts_back: bool = False  # the results keep their dtypes
    fallback: bool = False  # worth a try only while nothing smaller has worked


def _lines(visit: Visit) -> tuple[Frame, ...]:
    """Not the frames between these two: an optimizer reaches each weight at another depth."""
    stack = visit.site.stack
    return (headline_frame(stack), stack[-1]) if stack else ()


def same_source(visit: Visit) -> Scope:
    """An edit changes every run of that piece of source, in every layer."""
    op, lines = visit.node.op, _lines(visit)
    return lambda other: other.node.op == op and _lines(other) == lines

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


def _from_headline(visit: Visit) -> tuple[Frame, ...]:
    stack = visit.site.stack
    return stack[len(stack) - stack[::-1].index(headline_frame(stack)) - 1 :] if stack else ()


def same_source(visit: Visit) -> Scope:
    """An edit changes every run of that piece of source, in every layer."""
    op, stack = visit.node.op, _from_headline(visit)
    return lambda other: other.node.op == op and _from_headline(other) == stack

"""An edit of the source, as a replay can try it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlxnan.core.source import Frame, headline_frame
from mlxnan.graph.nodes import Var
from mlxnan.graph.walk import Visit
from mlxnan.replay.interpreter import Hook, unchanged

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


def widener(narrow: list[mx.Dtype], wide: mx.Dtype) -> Callable[[Any], Any]:
    """Changes a leaf of a call: an array of a narrow dtype, or that dtype as an argument."""
    stream = mx.cpu if wide == mx.float64 else None

    def widen(leaf: Any) -> Any:
        if isinstance(leaf, mx.array):
            return leaf.astype(wide, stream=stream) if leaf.dtype in narrow else leaf
        return wide if isinstance(leaf, mx.Dtype) and leaf in narrow else leaf

    return widen

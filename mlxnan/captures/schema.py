"""What a capture holds, once it is in memory."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from mlxnan.graph.construct import Shape
from mlxnan.graph.nodes import BirthKind, Evaluation, Graph, Node, Trace, Var
from mlxnan.report.model import Fix
from mlxnan.report.sections.divergence import Divergence
from mlxnan.report.sections.history import History

# What a function's Python gave when it was traced again at some shapes.
Retraces = dict[tuple[Trace, tuple[Shape, ...]], Trace]

# The nodes that are no plain op, and the options that each is saved with.
OPTIONS = {
    "grad": ("argnums", "argnames"),
    "value_and_grad": ("argnums", "argnames"),
    "vmap": ("in_axes", "out_axes"),
    "custom_function": ("rules",),
    "compile": ("name", "call", "made_trace"),
    "opaque": ("name",),
    **dict.fromkeys(("vjp", "jvp", "checkpoint", "call"), ()),
}

# By their names in the format. What was suspect is a fault by the time that it is captured.
BIRTH_KINDS = {
    "meant": BirthKind.ALLOWED,
    "written": BirthKind.WRITTEN,
    "quiet": BirthKind.BENIGN_INF,
    "data": BirthKind.DATA,
    "fault": BirthKind.FAULT,
}


class Unusable(ValueError):
    """A capture is damaged, or needs what this machine lacks. The message is one line."""


class ArrayOfOp(NamedTuple):
    """One array of one op, in terms that outlive a replay."""

    nodes: tuple[Node, ...]  # the op, then the transforms and compiled calls around it
    position: int  # among its outputs, or for a gradient among its operands
    derivative: tuple[str, ...]


class RangeSummary(NamedTuple):
    """The count of an array's non-finite values, and the range of the rest."""

    nonfinite: int
    low: float | None
    high: float | None


@dataclass(frozen=True, eq=False)
class SavedOp:
    """The origin's op as it ran. For a gradient, `arriving` is that of the op's output."""

    port: ArrayOfOp
    operands: list[mx.array]
    arriving: mx.array | None
    result: mx.array


@dataclass(frozen=True, eq=False)
class Contents:
    """A failing evaluation, with what its diagnosis needs from the process that ran it."""

    evaluation: Evaluation
    report: dict[str, Any]  # as JSON, from when the capture was made
    versions: dict[str, str]
    variables: dict[Var, str] = field(default_factory=dict)  # the program's names for arrays
    history: History | None = None  # of the calls before
    earlier: tuple[Trace, ...] = ()  # of that process: a kernel can be wrong because of them
    retraces: Retraces = field(default_factory=dict)
    witness: SavedOp | None = None
    fingerprints: dict[ArrayOfOp, RangeSummary] = field(default_factory=dict)  # on the way to it
    divergence: Divergence | None = None
    fixes: tuple[Fix, ...] = ()  # that were tried on the steps of the divergence
    guilty: Graph | None = None  # the step at which it began, as one node

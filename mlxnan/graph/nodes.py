"""What a recording is made of."""

import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypedDict

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks.masks import Mask
from mlxnan.core.source import Frame, Origin, headline_frame
from mlxnan.graph.modules import ModulePath


class BirthKind(enum.Enum):
    """How a non-finite value came about, which decides whether it raises an alarm."""

    ALLOWED = "made inside `allow`"
    WRITTEN = "an Inf that the program wrote; never an origin"
    BENIGN_INF = "an Inf that does no harm until it becomes NaN or reaches a loss or a gradient"
    DATA = "in data; does no harm until something is computed from it"
    MISSING = "computed from such data; suspect, for it may mark a missing value"
    GRADIENT_OVERFLOW = "suspect, for a loss scaler may test it and drop the step"
    FAULT = "anything else"


class Use(enum.Enum):
    """What the program does with the results of an evaluation."""

    EVALUATE = "nothing yet"
    READ = "takes their values into Python"
    SAVE = "writes them to a file"
    RETURN = "gets them from a guard"


@dataclass(frozen=True, eq=False)
class Provenance:
    """Where some elements of an evaluated array came from. Later evaluations start from it."""

    kind: BirthKind
    mask: Mask
    origin: Origin


Call = tuple[tuple[Any, ...], dict[str, Any]]  # the args and kwargs of an op
# How an input came about: the program built it from Python values or loaded it, it is older than
# the recording, an earlier evaluation or an unrecorded call made it, or its record was let go.
Source = Literal["data", "file", "given", "earlier", "unseen", "dropped"]


class Var:
    """One array of the recorded program. Only its identity says which."""

    __slots__ = ("dtype", "shape", "span")

    def __init__(self, dtype: mx.Dtype, shape: tuple[int, ...] | None = None) -> None:
        self.dtype = dtype
        # These two only spare the index check a replay, and may always be left out.
        self.shape = shape  # as recorded
        self.span: tuple[int, int] | None = None  # no value of these integers lies outside


@dataclass(frozen=True, slots=True)
class Site:
    """Where something ran. Inside a compiled function it is relative to the call."""

    stack: tuple[Frame, ...] = ()
    module: ModulePath | None = None
    allowed: bool = False

    @property
    def frame(self) -> Frame | None:
        """The line to show."""
        return headline_frame(self.stack) if self.stack else None

    @property
    def module_name(self) -> str | None:
        """The module's path, or None outside all modules and for the top-level model."""
        return (self.module.name() or None) if self.module else None

    def within(self, call: "Site") -> "Site":
        """Return this site as reached through one call of its compiled function."""
        return Site(
            call.stack + self.stack, self.module or call.module, call.allowed or self.allowed
        )


@dataclass(eq=False)  # no slots, so that it can be a weak key
class Body:
    """One run of a Python function that a transform called.

    It may read any `Var` made before it, and later nodes may read any that it made: closures
    and side effects need nothing more.
    """

    role: str  # "call", or the rule of a custom function: "vjp", "jvp" or "vmap"
    params: list[Var]
    nodes: list["Node"] = field(default_factory=list)
    template: Any = None  # what it returned, with a hole for each of `outputs`
    outputs: list[Var] = field(default_factory=list)
    names: dict[Var, str] = field(default_factory=dict)  # of params, as the caller knows them
    calls: int = 0  # of a compiled function's trace


class Options(TypedDict, total=False):
    """What a node needs beyond its arguments. An ordinary op has none."""

    argnums: list[int]  # grad and value_and_grad: the positional arguments to differentiate
    argnames: set[str]  # and the keyword arguments
    in_axes: Any  # vmap: the tree of axes that it was given
    out_axes: Any
    rules: tuple[str, ...]  # custom_function: the roles that it has a rule for
    name: str  # of a compiled function, or of the op that `function` stands for
    function: Callable[..., Any]  # runs in place of the op: an opaque call, or an edit of ours
    call: int | Any  # compile: the call's number, from 1. None if compiled before the patch.
    made_trace: bool  # compile: MLX traced the function during this call
    is_pure: bool  # compile, with a `late_trace`: it is MLX's own Python, so safe to run again


@dataclass(eq=False, slots=True)
class Node:
    """One call of MLX's Python API."""

    op: str  # its name under `mlx.core`, such as "linalg.norm" or "array.__add__"
    template: Any  # (args, kwargs) with a hole for each of `inputs`
    inputs: list[Var]
    site: Site
    device: mx.Device
    outputs: list[Var] = field(default_factory=list)
    weights: dict[Var, str] = field(default_factory=dict)  # inputs that belong to site.module
    options: Options = field(default_factory=Options)
    bodies: list[Body] = field(default_factory=list)
    trace: "Trace | None" = None  # of a compiled call
    # For a compiled call that MLX traced before recording began: makes a trace, on demand.
    late_trace: Callable[[], "Trace"] | None = None

    @property
    def needs_user_python(self) -> bool:
        """Whether a replay would first have to run the program's own Python once more."""
        return self.late_trace is not None and not self.options["is_pure"]


@dataclass(eq=False)
class Link:
    """The graph of a small earlier evaluation, until the recording needs the room."""

    graph: "Graph | None"


@dataclass(eq=False, slots=True)
class Input:
    """An array that a graph starts from."""

    array: mx.array
    source: Source
    site: Site = Site()
    name: str | None = None
    provenance: tuple[Provenance, ...] = ()  # of its non-finite elements, as far as it is known
    file: str | None = None  # that it was loaded from
    literal: Any = None  # the few numbers that the program made it from, before they were rounded
    link: Link | None = None  # to the evaluation that made it
    made_by: "Graph | None" = None  # kept for a while, if a compiled call went into it
    drawn_by: "Graph | None" = None  # the few ops that made it, if a random draw is among them
    is_gradient: bool = False
    is_tested: bool = False  # by `isnan` or the like, so the program knows that it may hold NaN
    reported: Hashable = None  # the key of the fault whose report was about its bad values


@dataclass(eq=False, slots=True)
class Graph:
    """Nodes in the order they ran, and the arrays that they start from."""

    inputs: dict[Var, Input]
    nodes: list[Node]


@dataclass(eq=False, slots=True)
class Trace:
    """One trace of a compiled function. Its params and outputs include the captured state."""

    name: str
    body: Body
    frozen: Graph  # of the arrays that the function read without being given them
    kinds: list[tuple[tuple[int, ...], mx.Dtype]]  # the shape and dtype of each param
    shapeless: bool
    output_names: list[str]
    site: Site  # of the call that made it
    function_id: int = 0  # tells functions of one name apart, while they live
    # Runs the Python again, for params of the given shapes. The thread must be recording.
    again: Callable[[list[tuple[int, ...]]], "Trace"] | None = None
    # In a trace made again: how the function reaches a frozen array, or a number, by name.
    sources: dict[Var | float, str] = field(default_factory=dict)
    holders: dict[str, str] = field(default_factory=dict)  # the tree that holds each such name
    rewritten: frozenset[Var] = frozenset()  # frozen arrays that the function itself replaces
    # The frozen arrays as the program had them. A replay of `frozen` may round otherwise.
    frozen_arrays: dict[Var, mx.array] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Value:
    """An array that the real run evaluated."""

    var: Var
    held: Input  # how later graphs will see it
    is_result: bool
    name: str | None = None


class PendingCheck(Protocol):
    """A check that began before an evaluation, and ends after it."""

    def before_run(self) -> bool:
        """Do what must come first, and return whether MLX can run the graph."""

    def after_run(self) -> None:
        """Evaluate what the check will need. Both are called on the thread that evaluates."""


@dataclass(eq=False, slots=True)
class Evaluation:
    """One evaluation: what it computed, and the graph that computes it.

    It has no `values` while it is yet to run, as when an index in it is out of range.
    """

    graph: Graph
    values: list[Value]
    wanted: list[Var] = field(default_factory=list)  # what the program asked for
    inspection: PendingCheck | None = None  # for silent faults
    last_ops: Graph | None = None  # its last nodes, from the real arrays that went into them
    use: Use = Use.SAVE  # under which all that is suspect is a fault, as it is in a capture

    def bad_values(self) -> list[Value]:
        """Scan the values, and return those that hold a NaN or an Inf."""
        flags = checks.nonfinite([value.held.array for value in self.values])
        return [value for value, flag in zip(self.values, flags, strict=True) if flag]

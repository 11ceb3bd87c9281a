"""What detection finds: typed facts, with no report made of them yet."""

import enum
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.checks.masks import Mask
from mlxnan.core.source import Frame, Origin, Place
from mlxnan.graph import collectives
from mlxnan.graph.nodes import Evaluation, Graph, Node, Value, Var
from mlxnan.graph.walk import Visit, walk
from mlxnan.origin.search import ReplayedFault
from mlxnan.report.model import BadResult
from mlxnan.report.sections.silent import Silent
from mlxnan.report.wording import Unknown


class Suspicion(enum.Enum):
    """Why a value may yet prove harmless. Each says what the report notes if it does not."""

    MISSING = "The program never tested or discarded it, as it would a missing value."
    GRADIENT_OVERFLOW = "The program never tested it, as a loss scaler would."
    TESTED = "The program never masked it."
    RAISED = ""  # by MLX, whose own traceback comes first
    GARBAGE = "The program never masked what the op made of it."


@dataclass(frozen=True, eq=False)
class Fault:
    """An evaluation that raises the alarm. It has an `origin`, or else `unknown` says why not."""

    when: str  # such as "call 3 of step()"
    results: tuple[BadResult, ...] = ()
    origin: Origin | None = None
    unknown: Unknown | None = None
    error: str = ""  # that ended the search for the origin
    unseen: tuple[Frame, ...] = ()  # calls that could not be seen into
    compile_only: bool | None = None
    traced_late: bool = False  # a compiled function had to be traced again
    notes: tuple[str, ...] = ()
    replayed: ReplayedFault | None = None  # what the experiments work on
    silent: Silent | None = None  # the op that leaves every result finite
    is_at_silent_op: bool = False  # that op is the origin, as for an index out of range
    is_before_silent_op: bool = False  # `replayed` ends at that op's operand, not at a result
    bad_index: tuple[Graph, Visit] | None = None  # the gather or scatter
    suspicion: Suspicion | None = None  # if it is a fault only by what follows
    garbage: dict[Var, Mask] = field(default_factory=dict)  # the finite results that it spoils
    started: float = field(default_factory=time.monotonic)  # when the search for it began

    @property
    def place(self) -> Place | None:
        """Where the bad value was born."""
        return None if self.origin is None or self.origin.unseen else self.origin.place

    @property
    def key(self) -> Hashable:
        """What stays the same when the same line fails again."""
        if self.place is not None:
            return self.place.key
        return self.compile_only, tuple(result.name for result in self.results)

    @property
    def is_from_another_rank(self) -> bool:
        """Whether the value came out of a collective, so that no experiment here can explain it."""
        place = self.place
        return place is not None and place.op in collectives.NAMES and place.part == "value"


def without_origin(
    evaluation: Evaluation, alarming: dict[Var, Mask], when: str, unknown: Unknown | None
) -> Fault:
    """Return a fault that names only the bad results of an evaluation."""
    graph = evaluation.graph
    traced = ((node.outputs, node.trace.output_names) for node in graph.nodes if node.trace)
    names = {var: name for both in traced for var, name in zip(*both, strict=True)}
    bad = [value for value in evaluation.values if value.var in alarming]
    nans = masks.nonempty({v: alarming[v.var] & masks.nan(v.held.array) for v in bad})
    results = tuple(
        _bad_result(v, alarming[v.var], nans.get(v), v.name or names.get(v.var)) for v in bad
    )
    return Fault(call_among(graph.nodes, when), results, unknown=unknown, unseen=unseen_in(graph))


def _bad_result(value: Value, mask: Mask, nans: Mask | None, name: str | None) -> BadResult:
    array = value.held.array
    dtype, nan = dtype_name(array.dtype), 0 if nans is None else masks.count(nans)
    name = name or f"{dtype} {list(array.shape) or 'scalar'}"
    return BadResult(name, dtype, tuple(array.shape), nan, masks.count(mask) - nan)


def results_with_nan(values: list[Value]) -> list[Value]:
    """Return the values that are results and hold a NaN, which is a fault without any replay."""
    results = [value for value in values if value.is_result]
    counts = checks.statistics_of_each([value.held.array for value in results])
    return [value for value, found in zip(results, counts, strict=True) if found.nan]


def unseen_in(graph: Graph) -> tuple[Frame, ...]:
    """Return the lines of a graph's calls that could not be seen into."""
    sites = [held.site for held in graph.inputs.values() if held.source == "unseen"]
    sites += [node.site for node in walk(graph.nodes) if node.op == "opaque"]
    return tuple(dict.fromkeys(site.frame for site in sites if site.frame))


def call_among(nodes: list[Node], otherwise: str) -> str:
    """Return "call 3 of step()" for the last compiled call that the program itself made."""
    for node in reversed(nodes):
        if node.op == "compile" and not node.site.module and node.options["call"] is not None:
            first = node.bodies[0].nodes[:1] if node.bodies else []
            if not any(inner.site.stack and inner.site.stack[0].in_mlx for inner in first):
                return f"call {node.options['call']:,} of {node.options['name']}()"
    return otherwise

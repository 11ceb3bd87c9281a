"""What the search finds, and what the proof and the fixes work on."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxnan.graph.nodes import Graph, Var
from mlxnan.graph.walk import Visit
from mlxnan.report.sections.upstream import UpstreamCause
from mlxnan.upstream.tensors import Elements


@dataclass(frozen=True, eq=False)
class Finding:
    """Elements of a tensor that went wrong there. The first is the one to show."""

    cause: UpstreamCause
    elements: Elements
    exact: float | None = None  # of the first, where rounding is to blame
    wrong: np.ndarray | None = None  # then also the mask of all that went the same way
    exact_values: np.ndarray | None = None  # and the whole tensor in float64
    constant: float | None = None  # of a mask, the count that a schedule has reached, or a jitter
    eigenvalues: tuple[float, float] | None = None  # the least and the greatest, for a factor
    is_strict: bool = False  # only `exact_values` may prove it, and no number near them
    path: tuple[Elements, ...] = ()  # for data: the same values, from the origin back


@dataclass(frozen=True)
class Lead:
    """A finding without its arrays, for the fixes."""

    cause: UpstreamCause
    visit: Visit | None  # None for data
    graph: Graph  # from the evaluation that holds the visit to that of the fault
    var: Var
    dtype: mx.Dtype
    constant: float | None
    has_a_true_value: bool  # in exact arithmetic the operand is not on the edge

    @staticmethod
    def of(finding: Finding) -> "Lead":
        """Return the lead that a finding gives."""
        tensor, exact = finding.elements.tensor, finding.exact
        is_inside = exact is not None and exact != 0 and abs(abs(exact) - 1) > 1e-13
        is_inside |= finding.cause in ("cancellation", "factorization") and exact is None
        where = tensor.tap.visit, tensor.run.joined(), tensor.tap.var, tensor.layout.dtype
        constant = None if finding.constant is None else float(finding.constant)
        return Lead(finding.cause, *where, constant, is_inside)

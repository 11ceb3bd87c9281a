"""What is known of an input's non-finite elements, from the evaluations before."""

import enum
from dataclasses import dataclass

from mlxnan.checks.masks import Mask
from mlxnan.core.source import Origin


class BirthKind(enum.Enum):
    """How a non-finite value came about, which decides whether it raises an alarm."""

    ALLOWED = "made inside `allow`"
    WRITTEN = "an Inf that the program wrote; never an origin"
    BENIGN_INF = "an Inf that does no harm until it becomes NaN or reaches a loss or a gradient"
    DATA = "in data; does no harm until something is computed from it"
    FAULT = "anything else"


@dataclass(frozen=True, eq=False)
class Provenance:
    """Where some elements of an evaluated array came from. Later evaluations start from it."""

    kind: BirthKind
    mask: Mask
    story: Origin

"""What is known of an input's non-finite elements, from the evaluations before."""

import enum
import itertools
from dataclasses import dataclass, field

from mlxnan.checks.masks import Mask
from mlxnan.core.source import PathStep, Place

_clock = itertools.count()


@dataclass(frozen=True)
class Origin:
    origin: Place
    title: str = ""  # such as "float16 overflow"
    why: str = ""
    nan: Place | None = None
    written: Place | None = None
    path: tuple[PathStep, ...] = ()
    inside_op: bool | None = False
    unseen: bool = False  # the origin is only where it came out of a call we could not see into
    time: int = field(default_factory=lambda: next(_clock))


class BirthKind(enum.Enum):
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

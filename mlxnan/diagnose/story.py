"""How a non-finite value came about, in a form that holds no array and outlives its graph."""

import itertools
from dataclasses import dataclass, field

from mlxnan.report.data import PathStep, Place

_clock = itertools.count()


@dataclass(frozen=True)
class Story:
    origin: Place
    title: str = ""  # such as "float16 overflow"
    why: str = ""
    nan: Place | None = None
    written: Place | None = None
    path: tuple[PathStep, ...] = ()
    inside_op: bool | None = False
    unseen: bool = False  # the origin is only where it came out of a call we could not see into
    time: int = field(default_factory=lambda: next(_clock))

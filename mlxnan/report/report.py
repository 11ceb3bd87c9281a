"""The report, and the sections that further questions add to it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from mlxnan.core.source import Frame, PathStep, Place
from mlxnan.report.model import BadResult, Fix, Hazard, KernelFault, Opinion, Row
from mlxnan.report.sections.batch import Batch
from mlxnan.report.sections.figures import Figures
from mlxnan.report.sections.headroom import Headroom
from mlxnan.report.sections.history import History
from mlxnan.report.sections.model_location import ModelLocation
from mlxnan.report.sections.noise import Noise
from mlxnan.report.sections.ranks import Ranks
from mlxnan.report.sections.silent import Silent
from mlxnan.report.sections.what_if import WhatIf


class Section(Protocol):
    """The answer to one further question. Each view shows it without knowing what it is."""

    def rows(self) -> Iterable[Row]: ...

    def as_json(self) -> Any: ...


SECTIONS = (
    *("silent", "terms", "ranks", "batch", "noise"),
    *("history", "headroom", "figures", "what_if"),
)


@dataclass(frozen=True)
class Report:
    """The answer for one alarm, or for one healthy call. `str` gives the text."""

    found: bool
    headline: str
    when: str | None = None
    origin: Place | None = None
    nan: Place | None = None
    written: Place | None = None
    why: str | None = None
    path: tuple[PathStep, ...] = ()
    results: tuple[BadResult, ...] = ()
    fixes: tuple[Fix, ...] = ()
    compile_only: bool | None = None
    inside_op: bool | None = None
    unseen: tuple[Frame, ...] = ()
    notes: tuple[str, ...] = ()
    verdict: str | None = None  # `compile_only` in words, for a compiled call
    kernel: KernelFault | None = None
    hazards: tuple[Hazard, ...] = ()
    opinions: tuple[Opinion, ...] = ()
    smallest_shapes: tuple[tuple[int, ...], ...] | None = None  # of operands, when `inside_op`
    repro: str | None = None  # the path of the reproducer
    capture: str | None = None  # the path of the capture
    silent: Silent | None = None
    terms: ModelLocation | None = None
    ranks: Ranks | None = None
    batch: Batch | None = None
    noise: Noise | None = None
    history: History | None = None
    headroom: Headroom | None = None
    figures: Figures | None = None
    what_if: WhatIf | None = None

    @property
    def sections(self) -> dict[str, Section | None]:
        """By JSON field, in the order of the text."""
        return {name: getattr(self, name) for name in SECTIONS}

    def to_dict(self) -> dict[str, Any]:
        """The fields that `--json` writes."""
        from mlxnan.report.json_view import as_dict

        return as_dict(self)

    def __str__(self) -> str:
        from mlxnan.report.text import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from mlxnan.report.page import as_fragment

        return as_fragment(self)


def noted(report: Report, *notes: str) -> Report:
    return replace(report, notes=(*report.notes, *notes))

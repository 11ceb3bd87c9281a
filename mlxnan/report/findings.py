"""The data of a whole report, which the views read."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from mlxnan.core.source import Frame, PathStep, Place
from mlxnan.report.model import BadResult, Fix, Hazard, KernelFault, Opinion, Section
from mlxnan.report.sections.batch import Batch
from mlxnan.report.sections.comparison import Comparison
from mlxnan.report.sections.divergence import Divergence
from mlxnan.report.sections.figures import Figures
from mlxnan.report.sections.headroom import Headroom
from mlxnan.report.sections.history import History
from mlxnan.report.sections.model_location import ModelLocation
from mlxnan.report.sections.noise import Noise
from mlxnan.report.sections.ranks import Ranks
from mlxnan.report.sections.silent import Silent
from mlxnan.report.sections.upstream import DataSource, Upstream
from mlxnan.report.sections.what_if import WhatIf

S = TypeVar("S", bound=Section)
F = TypeVar("F", bound="Findings")


class _Shortcut(Generic[S]):
    """Gives one class of section as an attribute, such as `report.batch`."""

    def __init__(self, kind: type[S]) -> None:
        self.kind = kind

    def __get__(self, findings: "Findings", owner: object) -> S | None:
        return findings.section(self.kind)


@dataclass(frozen=True)
class Findings:
    """All that a report holds. `Report` adds the views."""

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
    sections: tuple[Section, ...] = ()  # one of each class at most, in the order they were added

    # Those that the JSON always has a field for. Any other is read with `section`.
    upstream, data = _Shortcut(Upstream), _Shortcut(DataSource)
    silent, terms, ranks = _Shortcut(Silent), _Shortcut(ModelLocation), _Shortcut(Ranks)
    batch, noise, history = _Shortcut(Batch), _Shortcut(Noise), _Shortcut(History)
    headroom, figures, what_if = _Shortcut(Headroom), _Shortcut(Figures), _Shortcut(WhatIf)
    divergence = _Shortcut(Divergence)

    @property
    def comparison(self) -> Comparison | None:
        """What `mlxnan.compare` found. Only its reports have the JSON field."""
        return self.section(Comparison)

    def section(self, kind: type[S]) -> S | None:
        """Return the section of a class, if there is one."""
        return next((section for section in self.sections if isinstance(section, kind)), None)

    def with_section(self: F, new: Section | None) -> F:
        """Return a copy with `new` in place of any section of its class. None changes nothing."""
        by_name = {section.json_field: section for section in (*self.sections, new) if section}
        return replace(self, sections=tuple(by_name.values()))

    def with_notes(self: F, *notes: str) -> F:
        """Return a copy with further notes. No note is there twice."""
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))


STANDARD_SECTIONS = [each.kind for each in vars(Findings).values() if isinstance(each, _Shortcut)]

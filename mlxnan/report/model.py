"""The parts of what a diagnosis found."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, ClassVar, Literal

from mlxnan.core.source import Frame, Place
from mlxnan.report.words import op_in

Row = tuple[str, Sequence[str]]  # a label of up to 7 characters, and lines of plain text


def json_fields(item: Any, names: str = "", **given: object) -> dict[str, Any]:
    """Return the named attributes of a dataclass as JSON, or else all its fields.

    A value in `given` takes an attribute's place. `frame` becomes "file" and "line".
    """
    written: dict[str, Any] = {}
    for name in names.split() or [each.name for each in fields(item)]:
        value: Any = given[name] if name in given else getattr(item, name)
        written |= _line(value) if name == "frame" else {name: _plain(value)}
    return written


def place_json(place: Place) -> dict[str, Any]:
    """Return a place as JSON."""
    stack = [json_fields(frame, "file line function column end_column") for frame in place.stack]
    names = "op kind phase module input stack part dtype shape count index value operands"
    return json_fields(place, names, stack=stack)


def _line(frame: Frame | None) -> dict[str, Any]:
    return {"file": frame and frame.file, "line": frame and frame.line}


def _plain(value: Any) -> Any:
    if isinstance(value, Frame):
        return _line(value)
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "as_json"):
        return value.as_json()
    return json_fields(value) if is_dataclass(value) else value


class Section(ABC):
    """An optional part of a report. Every view shows it without knowing what it is."""

    json_field: ClassVar[str]

    @abstractmethod
    def rows(self) -> Iterable[Row]:
        """Yield its rows of the verbose text and of the page."""

    def short_rows(self) -> Iterable[Row]:
        """Yield what changes the reader's next step, the most useful first, for the short text."""
        return self.rows()

    def as_json(self) -> dict[str, Any]:
        """Return the value of its JSON field, which by default has all of a dataclass's fields."""
        return json_fields(self)


@dataclass(frozen=True)
class Baseline:
    """What the outcome of a fix was compared with."""

    # The finite values of the failing run: its results, the output of `op`, or the input of `op`.
    # Or else the results of a run in a wider dtype, or of one that is not compiled.
    kind: Literal["results", "output", "input", "float32", "float64", "uncompiled"]
    op: str = ""


# From the best to the worst. A fix cures if it gives what exact arithmetic would, or removes a
# divergence. It guards if no true value exists and it changes nothing that was healthy. Any other
# that makes the results finite only hides the fault.
Verdict = Literal["cures", "guards", "hides", "fails"]
# How a fix hides: it is not the true value, it changes the op for operands that were healthy, the
# fault is back within a few steps, a masked entry counts, it overwrites bad data, or the results
# depend on a number that it made up.
Flaw = Literal["departs", "changes-healthy", "returns", "unmasks", "bad-data", "arbitrary"]


@dataclass(frozen=True)
class Fix:
    """A change that was tried by replay."""

    change: str
    verdict: Verdict
    moved: float | None = None  # the largest difference, over the largest reference magnitude
    baseline: Baseline | None = None
    value: float | None = None  # of the loss if that was bad, or of the one bad number
    flaw: Flaw | None = None
    code: str | None = None  # to type
    frame: Frame | None = None  # the line that the code replaces
    next_origin: Place | None = None  # of the fault that remains, if its own op is finite

    @property
    def finite(self) -> bool:
        """Whether the results are finite with it, but for Infs that are no fault."""
        return self.verdict != "fails"

    @property
    def works(self) -> bool:
        """Whether it cures or guards, and does not only hide the fault."""
        return self.verdict in ("cures", "guards")

    @property
    def reference(self) -> str | None:
        """The baseline as the JSON names it."""
        if self.baseline is None:
            return None
        op = self.baseline.op
        names = {"results": "old results", "output": f"old {op}", "input": f"the old input of {op}"}
        return names.get(self.baseline.kind, self.baseline.kind)


@dataclass(frozen=True)
class BadResult:
    """A result that raised the alarm."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nan: int
    inf: int


@dataclass(frozen=True)
class KernelOp:
    """An op that a fused kernel holds all or part of."""

    op: str
    phase: Literal["forward", "backward"]
    frame: Frame | None
    module: str | None = None

    def as_json(self) -> dict[str, Any]:
        return json_fields(self, "op phase module frame")


@dataclass(frozen=True)
class Kernel:
    """A kernel that MLX builds for a compiled function."""

    name: str
    function: str
    ops: tuple[KernelOp, ...]
    call: Frame | None = None  # of the function

    @property
    def lines(self) -> tuple[Frame, ...]:
        frames = {(op.frame.file, op.frame.line): op.frame for op in self.ops if op.frame}
        return tuple(frames.values())

    @property
    def by_line(self) -> tuple[tuple[tuple[Frame, ...], tuple[str, ...]], ...]:
        """For each source line, its calls and the names of their ops, each once."""
        lines: dict[object, tuple[dict[Frame, None], dict[str, None]]] = {}
        for op in self.ops:
            frames, ops = lines.setdefault(op.frame and (op.frame.file, op.frame.line), ({}, {}))
            frames.update({op.frame: None} if op.frame else {})
            ops[op_in(op.phase, op.op)] = None
        return tuple((tuple(frames), tuple(ops)) for frames, ops in lines.values())

    def as_json(self) -> dict[str, Any]:
        return json_fields(self, "name function call lines ops")


@dataclass(frozen=True)
class KernelFault:
    """The smallest piece of a compiled function that was seen to give other values compiled."""

    cause: Literal["kernel", "history", "simplifier", "shape"]
    region: Kernel  # named as it is when compiled alone
    real: Kernel | None  # the kernel of the whole function that holds it
    smallest: bool  # False if the budget ended first
    wrong: KernelOp  # whose result differs
    index: tuple[int, ...]
    compiled: str
    eager: str
    rounding: bool  # the two differ in the last bits only
    alternatives: tuple[str, ...] = ()  # kernels of the same ops that could not be told from it
    source: str | None = None
    reconstructed: bool = False  # `source` is a list of ops, not MLX's text
    after: Kernel | None = None  # for history: the kernel that must have been built first
    spoiled: tuple[KernelOp, ...] = ()  # ops of the real kernel that make it Inf or NaN

    @property
    def lines(self) -> tuple[Frame, ...]:
        """Those of the kernel's lines that take part in the failure."""
        return replace(self.region, ops=self.region.ops + self.spoiled).lines


@dataclass(frozen=True)
class Hazard:
    """Something that a trace froze though the program changes it, or a draw that can fail."""

    kind: Literal["frozen-key", "frozen-value", "stale-capture", "baked-shape", "sampling-tail"]
    frame: Frame
    advice: str
    probability: float | None = None  # per call, of a failing draw

    def as_json(self) -> dict[str, Any]:
        """Return its JSON, with a probability only if it has one."""
        return json_fields(self, "kind frame advice" if self.probability is None else "")


@dataclass(frozen=True)
class Opinion:
    """The origin's element, computed another way."""

    how: str
    value: str

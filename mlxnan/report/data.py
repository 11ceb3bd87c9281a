"""The parts of what a diagnosis found."""

import linecache
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

Row = tuple[str, Sequence[str]]  # a label of up to 7 characters, and lines of plain text


@dataclass(frozen=True, slots=True)
class Frame:
    """One entry of a source stack. Columns count UTF-8 bytes, where Python has them."""

    file: str
    line: int
    function: str
    qualified_name: str = ""
    column: int | None = None
    end_column: int | None = None
    in_mlx: bool = False
    # In a capture: the file's lines by number. The file of that name here may be another.
    excerpt: Mapping[int, str] | None = field(default=None, compare=False, repr=False)

    @property
    def short_name(self) -> str:
        """The function with its class, but without the functions around it."""
        return (self.qualified_name or self.function).rpartition("<locals>.")[2]

    def text(self, offset: int = 0) -> str:
        """The source line, or one near it. Empty if it is not known."""
        if self.excerpt is not None:
            return self.excerpt.get(self.line + offset, "")
        return linecache.getline(self.file, self.line + offset).rstrip()


def headline_frame(stack: Sequence[Frame]) -> Frame:
    """The innermost frame outside MLX itself."""
    return next((frame for frame in reversed(stack) if not frame.in_mlx), stack[-1])


@dataclass(frozen=True)
class Place:
    """An op, or an input, and the non-finite values that it gave."""

    op: str
    kind: Literal["nan", "inf", "index", "input"]
    phase: Literal["forward", "backward"]
    module: str | None
    input: str | None
    stack: tuple[Frame, ...]  # outermost first
    dtype: str
    shape: tuple[int, ...]
    count: int  # of the non-finite values that started here
    index: tuple[int, ...]  # of one that reaches the result
    value: str  # at that index: "nan", "+inf" or "-inf"
    operands: tuple[str, ...] = ()  # at that index, or in summary where the op mixes elements
    part: Literal["value", "gradient", "tangent"] = "value"  # which of the op's arrays it is

    @property
    def frame(self) -> Frame | None:
        """The line to show."""
        return headline_frame(self.stack) if self.stack else None

    @property
    def name(self) -> str:
        """What a headline calls it. MLX's cross entropy is one op on a GPU, but many on a CPU."""
        inner = self.stack[-1] if self.stack else None
        is_inside = inner is not None and inner.in_mlx and inner.function == "cross_entropy"
        return "cross_entropy" if is_inside or self.op == "fast.cross_entropy" else self.op


@dataclass(frozen=True)
class PathStep:
    """An op that the non-finite value passed through."""

    op: str
    module: str | None
    value: str | None = None  # where it changes
    phase: str = "forward"


@dataclass(frozen=True)
class Fix:
    """A change that was tried by replay."""

    change: str
    finite: bool
    moved: float | None = None  # the largest difference, over the largest reference magnitude
    reference: str | None = None  # what it was compared with
    value: float | None = None  # of the first bad result that is a scalar, such as the loss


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


@dataclass(frozen=True)
class Opinion:
    """The origin's element, computed another way."""

    how: str
    value: str

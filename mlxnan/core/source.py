"""Places in the user's source, and the values that an op gave there."""

import itertools
import linecache
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Literal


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
        """Return the source line, or one near it. It is empty if it is not known."""
        if self.excerpt is not None:
            return self.excerpt.get(self.line + offset, "")
        return linecache.getline(self.file, self.line + offset).rstrip()


def headline_frame(stack: Sequence[Frame]) -> Frame:
    """Return the innermost frame outside MLX itself."""
    return next((frame for frame in reversed(stack) if not frame.in_mlx), stack[-1])


@dataclass(frozen=True)
class Place:
    """An op, or an input, and the non-finite values that it gave."""

    op: str
    kind: Literal["nan", "inf", "index", "input", "wrong"]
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
    def key(self) -> Hashable:
        """What is the same for every failure of this op, in this run and the next."""
        line = self.frame and (self.frame.file, self.frame.line, self.frame.column)
        return self.op, self.phase, self.module, self.input, line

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
    in_rule: bool = False  # the op itself ran in the backward pass, in a user's vjp rule


_clock = itertools.count()


@dataclass(frozen=True)
class Origin:
    """How a non-finite value came about, in a form that holds no array and outlives its graph."""

    place: Place  # where it was born
    title: str = ""  # such as "float16 overflow"
    why: str = ""
    nan: Place | None = None  # where it became NaN
    written: Place | None = None  # where the program wrote the Inf that it was made of
    path: tuple[PathStep, ...] = ()
    inside_op: bool | None = False
    unseen: bool = False  # `place` is only where it came out of a call we could not see into
    title_names_the_op: bool = False  # as "division by zero" does
    time: int = field(default_factory=lambda: next(_clock))


def frames(innermost: FrameType | None) -> Iterator[FrameType]:
    """Yield a stack's frames, from the innermost."""
    while innermost is not None:
        yield innermost
        innermost = innermost.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_own_module(name: object) -> bool:
    """Return whether a module's name is that of mlxnan or of a part of it."""
    return str(name).partition(".")[0] == "mlxnan"


def is_own_frame(frame: FrameType) -> bool:
    """Return whether a frame runs mlxnan's code, and so is left out of what users see."""
    return is_own_module(frame.f_globals.get("__name__"))

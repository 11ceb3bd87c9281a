"""Places in the user's source, and the values that an op gave there."""

import linecache
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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

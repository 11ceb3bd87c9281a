"""What a scan finds, and how it reads as text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from mlxnan.core.console import literal
from mlxnan.report.words import counted, number


@dataclass(frozen=True)
class ArrayScan:
    """What is not finite in one array, and the range of what is.

    `first_bad` is the first NaN or Inf in row-major order. It is `()` for a bad scalar, so compare
    it with None. `overflows_float16` says that a cast would turn a finite float into an Inf.
    """

    dtype: str
    shape: tuple[int, ...]
    nan: int
    posinf: int
    neginf: int
    first_bad: tuple[int, ...] | None
    finite_min: float | None
    finite_max: float | None
    overflows_float16: bool

    def __str__(self) -> str:
        parts = [f"{self.dtype} {list(self.shape)}"]
        if self.first_bad is not None:
            counts = {"NaN": self.nan, "+inf": self.posinf, "-inf": self.neginf}
            bad = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
            parts.append(bad + (f", first at {list(self.first_bad)}" if self.shape else ""))
        if self.finite_min is not None and self.finite_max is not None:
            parts.append(f"finite from {number(self.finite_min)} to {number(self.finite_max)}")
        if self.overflows_float16:
            parts.append("would overflow float16")
        return "; ".join(parts)


class Scan(Mapping[str, ArrayScan]):
    """A read-only mapping from dotted names to what each array holds."""

    def __init__(self, arrays: Mapping[str, ArrayScan]) -> None:
        self._arrays = dict(arrays)

    @property
    def found(self) -> bool:
        """Whether any array holds a NaN or an Inf."""
        return any(array.first_bad is not None for array in self.values())

    def __getitem__(self, name: str) -> ArrayScan:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        shown = [name for name, array in self.items() if is_notable(array) or len(self) == 1]
        lines = [line(name, self[name]) for name in shown]
        lines.append(summary(list(self.values()), "array"))
        return "\n".join(literal(text).plain for text in lines)


def is_notable(array: ArrayScan) -> bool:
    """Return whether an array needs a look: it is not finite, or would overflow float16."""
    return array.first_bad is not None or array.overflows_float16


def line(name: str, array: ArrayScan) -> str:
    """Describe one array in a line."""
    return f"{name}: {array}" if name else str(array)


def summary(arrays: Sequence[ArrayScan], noun: str) -> str:
    """Sum up a scan in a line, which calls each array a `noun`."""
    bad = sum(array.first_bad is not None for array in arrays)
    large = sum(array.overflows_float16 for array in arrays)
    total = counted(len(arrays), noun)
    verdict = f"NaN or Inf in {bad:,} of {total}" if bad else f"no NaN or Inf in {total}"
    return verdict + (f"; {large:,} would overflow float16" if large else "")

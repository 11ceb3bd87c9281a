"""A value that is finite but wrong, and the account of what `--verify` checked."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from mlxnan.core.source import Place
from mlxnan.report.model import Row, Section
from mlxnan.report.wording import WRONG_KERNEL
from mlxnan.report.words import counted, op_in

Cause = Literal[
    "kernel",
    "frozen-key",
    "frozen-value",
    "stale-capture",
    "baked-shape",
    "collapse",
    "inexact",
    "stall",
    "lost-update",
    "wrap",
    "device",
]
Reference = Literal["uncompiled", "float32", "int64", "cpu"]

_FROZEN = "The same Python gives other results uncompiled."
# For each cause: its headline, its reason, and what to do.
_WORDS: dict[Cause, tuple[str, str, str]] = {
    "kernel": (
        "{function}() gives other values when compiled",
        WRONG_KERNEL,
        "",
    ),
    "frozen-key": ("{function}() repeats its random draw in every call", _FROZEN, ""),
    "frozen-value": ("{function}() uses a Python value that has since changed", _FROZEN, ""),
    "stale-capture": ("{function}() uses an array that has since changed", _FROZEN, ""),
    "baked-shape": ("{function}() keeps a shape from its first call", _FROZEN, ""),
    "collapse": (
        "positions collapse in {dtype}, in {op}",
        "{dtype} is too coarse to tell these numbers from their neighbours, and later ops "
        "depend on the difference.",
        "Keep them in float32 or as integers, and cast what is computed from them.",
    ),
    "inexact": (
        "{op} is wrong in {dtype}",
        "On the same operands, it is further from float32 than rounding them explains, as when "
        "a sum stalls or a value underflows.",
        "Cast its operands to float32.",
    ),
    "stall": (
        "a running sum stalls in {dtype}, in {op}",
        "The steps of {dtype} at the size of the sum are too coarse for what is added to it.",
        "Keep the sum in float32.",
    ),
    "lost-update": (
        "updates round away in {dtype}, in {op}",
        "Each is under half a step of {dtype} at the size of its value, which stays as it was.",
        "Keep what is updated in float32, and cast it where it is used.",
    ),
    "wrap": (
        "an integer wraps around in {op}",
        "The true value does not fit the integer dtype that it is computed in.",
        "Cast to a wider or a signed dtype first. If it is meant, use mlxnan.allow().",
    ),
    "device": (
        "{op} differs between the GPU and the CPU, with {platform}",
        "On the same operands, they are further apart than rounding explains. One known reason "
        "is that a GPU takes values under 1.2e-38 for 0.",
        "Scale tiny values up, or run the op with stream=mx.cpu.",
    ),
}
_SIDES: dict[Reference, tuple[str, str]] = {
    "uncompiled": (" compiled", "uncompiled"),
    "float32": ("", "in float32"),
    "int64": ("", "in int64"),
    "cpu": (" on the GPU", "on the CPU"),
}


@dataclass(frozen=True)
class Difference:
    """An array that departs from its reference, and the element that does so most."""

    dtype: str
    shape: tuple[int, ...]
    count: int
    index: tuple[int, ...]
    value: str
    reference: str


@dataclass(frozen=True)
class Wrong(Section):
    """What the origin gave, what it should have, and what that does to a result."""

    json_field = "wrong"

    cause: Cause
    against: Reference
    op: Difference | None  # None if the right values were never computed
    result: Difference | None = None
    function: str | None = None  # that is compiled
    lost: float | None = None  # the share of all updates, by their size
    steps: int | None = None  # that this is estimated over

    def headline(self, place: Place, platform: str) -> str:
        """Return the headline of the report."""
        op = op_in(place.phase, place.name)
        op = f"{place.module} ({op})" if place.module else op
        words = _WORDS[self.cause][0]
        return words.format(function=self.function, dtype=place.dtype, op=op, platform=platform)

    def why(self, place: Place) -> str:
        """Return the sentence of the Why row."""
        return _WORDS[self.cause][1].format(dtype=place.dtype)

    def rows(self) -> Iterator[Row]:
        # The rows of a kernel have them.
        if self.op is not None and (self.cause != "kernel" or self.result is None):
            yield "Values", [f"The value{self._both(self.op)}."]
        if self.result is not None:
            kind = f"{self.result.dtype} {list(self.result.shape) or 'scalar'}"
            yield "Result", [f"A result, {kind},{self._both(self.result)}."]
        if self.lost is not None and self.steps is not None:
            steps = counted(self.steps, "step")
            yield "Lost", [f"About {self.lost:.0%} of what was to be added in {steps}."]
        if advice := _WORDS[self.cause][2]:
            yield "Advice", [advice]

    def _both(self, found: Difference) -> str:
        at = f" at {list(found.index)}" if found.index else ""
        own, other = _SIDES[self.against]
        return f"{at} is {found.value}{own}, and {found.reference} {other}"


@dataclass(frozen=True)
class Verified(Section):
    """How much of a run was compared with each reference."""

    json_field = "verified"

    evaluations: int
    checked: int
    unfinished: int  # evaluations whose check was cut short
    compiled_calls: int
    traced_again: int
    float32_ops: int
    int64_ops: int
    cpu_ops: int
    skipped_ops: int

    def rows(self) -> Iterator[Row]:
        parts = [
            (self.compiled_calls, "compiled call", "against the same ops uncompiled"),
            (self.traced_again, "compiled call", "against a new trace of the Python"),
            (self.float32_ops, "op", "in float16 or bfloat16 against float32"),
            (self.int64_ops, "integer op", "against int64"),
            (self.cpu_ops, "op", "on the GPU against the CPU"),
        ]
        lines = [f"{counted(count, noun)} {how}" for count, noun, how in parts if count]
        share = f"Checked {self.checked:,} of {counted(self.evaluations, 'evaluation')}"
        nothing = ", and compared nothing: no op was compiled, narrow or on a GPU."
        yield "Verify", [share + (":" if lines else nothing), *lines]
        left = [(self.unfinished, "evaluation"), (self.skipped_ops, "op")]
        if any(count for count, _ in left):
            what = " and ".join(counted(*each) for each in left if each[0])
            yield "Skipped", [f"{what}, for want of time, of memory, or of a way to run again."]

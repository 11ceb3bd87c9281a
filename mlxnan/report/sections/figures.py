"""The numbers that the report page draws. The text has no row for them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mlxnan.report.model import Kernel, Row, Section, json_fields
from mlxnan.report.sections.headroom import Layer, Part

# A cell of a map, from the least to the most telling. A capital means all of its elements.
FINITE, CELL_KINDS = ".", {"m": "-inf", "p": "+inf", "n": "NaN"}


def axis_across(shape: tuple[int, ...]) -> int:
    """Return the last axis that is longer than 1. In a map, all before it run down."""
    return max(axis for axis, length in enumerate(shape) if length > 1)


@dataclass(frozen=True)
class ElementMap:
    """Where an array of more than one element is not finite."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    cells: tuple[str, ...]  # a string for each row
    cell_size: tuple[int, int]  # the rows and columns of the array that one cell stands for
    counts: tuple[int, ...]  # of elements, in the order of CELL_KINDS
    marked: tuple[int, int] | None = None  # the cell of the element that the report names


@dataclass(frozen=True)
class Figures(Section):
    """The magnitudes, element maps and kernels of one failure."""

    json_field = "figures"

    layers: tuple[Layer, ...] = ()  # behind the bad results, in the order that they ran
    spoiled: tuple[tuple[str, Part], ...] = ()  # where the fault leaves non-finite values
    maps: tuple[ElementMap, ...] = ()
    kernels_on_path: tuple[Kernel, ...] = ()
    other_kernels: tuple[Kernel, ...] = ()  # of the same compiled functions
    left_out: tuple[str, ...] = ()  # a sentence for each figure that was past its limit

    def rows(self) -> Iterable[Row]:
        return ()

    def as_json(self) -> dict[str, Any]:
        layers, kernels = self.layers, self.kernels_on_path
        return {"layers": list(map(json_fields, layers)), "kernels": [k.as_json() for k in kernels]}

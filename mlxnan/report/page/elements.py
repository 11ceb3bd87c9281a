"""Maps of the elements that are not finite."""

import itertools
import math
from collections.abc import Iterator, Sequence

from mlxnan.report.page.markup import Html, legend, section, tag
from mlxnan.report.sections.figures import CELL_KINDS, FINITE, ElementMap, axis_across
from mlxnan.report.words import counted

_CLASSES = {"m": "low", "p": "inf", "n": "nan"}
_LARGEST_CELL, _WIDTH, _HEIGHT, _RING = 22, 192, 128, 2  # in pixels


def maps(found: Sequence[ElementMap]) -> Html | None:
    if not found:
        return None
    kinds = enumerate(CELL_KINDS.items())
    entries = [(_CLASSES[k], name) for i, (k, name) in kinds if any(m.counts[i] for m in found)]
    entries.append(("blank", "finite"))
    if any(cell.islower() for one in found for row in one.cells for cell in row):
        entries.append(("nan.some", "pale: only part of the cell"))
    if any(one.marked for one in found):
        entries.append(("marked", "the element named above"))
    return section("Bad elements", tag("div.maps", map(_map, found)), legend(entries))


def _map(one: ElementMap) -> Html:
    rows, columns = len(one.cells), len(one.cells[0])
    width, height = min(columns * _LARGEST_CELL, _WIDTH), min(rows * _LARGEST_CELL, _HEIGHT)
    shapes = [tag("rect.blank", width=columns, height=rows), *_runs(one)]
    lines = [f"M{x} 0v{rows}" for x in range(1, columns)] * (width >= 6 * columns)
    lines += [f"M0 {y}h{columns}" for y in range(1, rows)] * (height >= 6 * rows)
    shapes.append(tag("path.gaps", d="".join(lines)))
    if one.marked is not None:
        shapes.append(_ring(one.marked, _RING * columns / width, _RING * rows / height))
    counts = [f"{n:,} {kind}" for n, kind in zip(one.counts, CELL_KINDS.values(), strict=True) if n]
    summary = f"{', '.join(counts)} in {one.dtype} {list(one.shape)}"
    drawing = tag(
        "svg",
        shapes,
        viewBox=f"0 0 {columns} {rows}",
        preserveAspectRatio="none",
        width=width,
        height=height,
        role="img",
        aria_label=summary,
    )
    caption = tag("figcaption", tag("code", one.name), tag("small", summary))
    return tag("figure", caption, drawing, tag("small", _axes(one)))


def _ring(cell: tuple[int, int], across: float, down: float) -> Html:
    """Outside the cell, which may be thinner than the line."""
    x, y = f"{cell[1] - across:.2f}", f"{cell[0] - down:.2f}"
    return tag("rect.marked", x=x, y=y, width=f"{1 + 2 * across:.2f}", height=f"{1 + 2 * down:.2f}")


def _runs(one: ElementMap) -> Iterator[Html]:
    for y, row in enumerate(one.cells):
        for cell, run in itertools.groupby(enumerate(row), lambda pair: pair[1]):
            if cell != FINITE:
                (x, _), *rest = run
                kind = f"{_CLASSES[cell.lower()]}.{'some' * cell.islower()}"
                yield tag(f"rect.{kind}", x=x, y=y, width=1 + len(rest), height=1)


def _axes(one: ElementMap) -> str:
    last = axis_across(one.shape)
    down = "" if not last else "Axis 0 down, " if last == 1 else f"Axes 0 to {last - 1} down, "
    text = f"{down}{'axis' if down else 'Axis'} {last} across."
    each = math.prod(one.cell_size)
    return text if each == 1 else f"{text} A cell is {counted(each, 'element')}."

"""What the charts of magnitude and of error by layer have in common: axes, bars and an overview."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from mlxnan.report.page.markup import Content, Html, at, folded, tag

L = TypeVar("L")
Ticks = Iterable[tuple[float, str]]  # a position from 0 to 1, and its label

_MOST_FOLDED = 2000
_HEIGHT, _TOP, _BOTTOM = 200, 6, 178  # of the overview, in pixels


def bar_axis(ticks: Ticks, columns: Iterable[str]) -> Html:
    """Draw the row above the bars: their scale, and the title of each column of numbers."""
    labels = (tag("text", text, x=at(x), y=12, text_anchor="middle") for x, text in ticks)
    heads = (tag("small.value", column) for column in columns)
    return tag("div.bar", tag("span"), tag("svg", labels, height=16), heads)


def bar_row(name: str, shapes: Content, values: Content) -> Html:
    """Draw the row of one layer."""
    drawing = tag("svg", shapes, height=24, aria_hidden="true")
    return tag("div.bar", tag("code", name), drawing, values)


def all_bars(layers: Sequence[L], draw: Callable[[Sequence[L]], Html]) -> Html:
    """Draw the bars of all layers, folded away."""
    which = "All" if len(layers) <= _MOST_FOLDED else f"The first {_MOST_FOLDED:,} of"
    return folded(f"{which} {len(layers):,} layers", draw(layers[:_MOST_FOLDED]))


def overview(title: str, ticks: Ticks, shapes: Content, caption: str) -> Html:
    """Draw the shapes of all layers side by side, over a grid."""
    grid = (
        (across("grid", y), tag("text", text, x=-6, y=height(y) + 4, text_anchor="end"))
        for y, text in ticks
    )
    below = tag("text", caption, x="50%", y=_HEIGHT - 5, text_anchor="middle")
    drawing = tag("svg.wide", grid, shapes, below, height=_HEIGHT, role="img", aria_label=title)
    return tag("div.overview", drawing)


def height(position: float) -> float:
    """Return where a position from 0 to 1 is in an overview, in pixels from its top."""
    return round(_BOTTOM - position * (_BOTTOM - _TOP), 1)


def across(kind: str, position: float) -> Html:
    """Draw a line across an overview."""
    return tag(f"line.{kind}", x1=0, x2="100%", y1=height(position), y2=height(position))


def dot_radius(layers: int) -> float:
    """Return the size of a layer's dot in an overview of so many."""
    return 3.5 if layers < 100 else 2.2

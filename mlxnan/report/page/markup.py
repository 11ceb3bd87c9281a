"""Builds HTML in which every plain string is text."""

import html
from collections.abc import Iterable
from typing import TypeAlias

from mlxnan.core.console import literal


class Html(str):
    """Markup of our own. Only `tag` and the style sheet make it."""


Content: TypeAlias = "str | Iterable[Content] | None"


def _joined(content: Content) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(_escaped(content))
    return Html("".join(map(_joined, content or ())))


def tag(name: str, *content: Content, **attributes: str | float | None) -> Html:
    """Return an element. `name` may carry classes, as "p.dim" does, and `a_b` is written a-b."""
    element, *classes = name.split(".")
    attributes["class"] = " ".join(filter(None, classes)) or None
    written = "".join(
        f' {key.replace("_", "-")}="{_escaped(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{element}{written}>{_joined(content)}</{element}>")


def section(title: str, *content: Content) -> Html:
    """Return a section under a heading."""
    return tag("section", tag("h2", title), content)


def folded(summary: str, *content: Content) -> Html:
    """Return content that is hidden until its summary is clicked."""
    return tag("details", tag("summary", summary), content)


def legend(entries: Iterable[tuple[str, str]]) -> Html:
    """Return a legend. Each entry is a class that sets a colour, and its meaning."""
    return tag("p.legend", (tag("span", tag(f"i.{kind}"), text) for kind, text in entries))


def at(share: float) -> str:
    """Return a position as a percentage, so that a drawing stretches and its text does not."""
    return f"{share:.2%}"


def _escaped(text: str) -> str:
    return html.escape(text if text.isprintable() else literal(text).plain)

"""Builds HTML in which every plain string is text."""

import html
from collections.abc import Iterable
from typing import TypeAlias

from mlxnan.core.console import literal


class Html(str):
    """Markup of our own. Only `tag` and the style sheet make it."""


Content: TypeAlias = "str | Iterable[Content] | None"


def joined(content: Content) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(_escaped(content))
    return Html("".join(map(joined, content or ())))


def tag(name: str, *content: Content, **attributes: str | float | None) -> Html:
    """`name` may carry classes, as in "p.dim". An underscore in an attribute is a hyphen."""
    element, *classes = name.split(".")
    attributes["class"] = " ".join(filter(None, classes)) or None
    written = "".join(
        f' {key.replace("_", "-")}="{_escaped(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{element}{written}>{joined(content)}</{element}>")


def section(title: str, *content: Content) -> Html:
    return tag("section", tag("h2", title), content)


def folded(summary: str, *content: Content) -> Html:
    return tag("details", tag("summary", summary), content)


def legend(entries: Iterable[tuple[str, str]]) -> Html:
    """Each entry is a class that sets a colour, and its meaning."""
    return tag("p.legend", (tag("span", tag(f"i.{kind}"), text) for kind, text in entries))


def at(share: float) -> str:
    """A position in a drawing that is as wide as the page, and whose text keeps its size."""
    return f"{share:.2%}"


def _escaped(text: str) -> str:
    return html.escape(text if text.isprintable() else literal(text).plain)

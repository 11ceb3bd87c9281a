"""Real reports for the tests of the page, and a reader of its HTML."""

import runpy
from dataclasses import replace
from html.parser import HTMLParser

import mlx.core as mx
from support import explain, write

from mlxnan.report.model import Fix, Hazard
from mlxnan.report.sections.history import Growth, History, Point

MODEL = """
import mlx.core as mx
import mlx.nn as nn

class Square(nn.Module):
    def __call__(self, x):
        é = 1; return x * x  # {comment}

class Model(nn.Module):
    def __init__(self, name):
        super().__init__()
        self[name] = Square()

    def __call__(self, x):
        return mx.softmax(next(iter(self.values()))(x), axis=-1)
"""


def overflow(folder, name="square", comment="", file="program.py"):
    """A fault with all that the page can show. Every name in it is `name`."""
    path = write(folder, MODEL.replace("{comment}", comment), file)
    model = runpy.run_path(str(path))["Model"](name)
    x = mx.array([[1, 2, 3], [4, 300, 5]], mx.float16)
    report = explain(lambda batch: {name: model(batch[name])}, {name: x})
    points = tuple(Point(at, {name: 10.0**at}, {f"{name}.w": 0.0}) for at in range(1, 5))
    return replace(
        report.with_section(History("call", 5, points, (Growth(name, 1, 10, 4, 1e4),))),
        hazards=(Hazard("frozen-key", report.origin.frame, name),),
        fixes=(*report.fixes, Fix(name, "cures")),
        notes=(name, f"{name}  {name}"),
        capture=name,
    )


class Document(HTMLParser):
    """`elements` holds each element's tag, attributes and text."""

    def __init__(self, html):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(html)
        assert not self._open

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes), []))
        if tag not in ("meta", "link"):
            self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self._open.pop()[0] == tag

    def handle_data(self, data):
        for _, _, text in self._open:
            text.append(data)

    def find(self, selector):
        name, *classes = selector.split(".")
        return [
            (attributes, "".join(text))
            for tag, attributes, text in self.elements
            if tag == name and set(classes) <= set(attributes.get("class", "").split())
        ]

    def texts(self, selector):
        return [text for _, text in self.find(selector)]

"""MLX's own graph of primitives behind some arrays, read from `mx.export_to_dot`."""

import io
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from mlxnan.graph.deep_stack import on_a_deep_stack

_LINE = re.compile(r'^(?:\{ (\d+) \[label ="(.*)", shape|"(\w+)" -> \d|\d+ -> "(\w+)")', re.M)
# Each gives its last input as it is. A custom function takes its result after its arguments.
_HANDLES = ("StopGradient", "CustomTransforms")
_export_to_dot, _stop_gradient = mx.export_to_dot, mx.stop_gradient


@dataclass(eq=False, slots=True)
class Primitive:
    """One operation that MLX has yet to run. Arrays go by their names in the export."""

    id: int
    label: str
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


class Dag:
    """The unevaluated work behind `arrays`. Reading it evaluates nothing."""

    def __init__(self, arrays: Sequence[mx.array]) -> None:
        # The export takes only so many names, and two of our arrays may be the same one. So we
        # put a new handle on each, and look at what the handles, which nothing reads, point to.
        handles = [_stop_gradient(array, stream=mx.cpu) for array in arrays]
        text = io.StringIO()
        on_a_deep_stack(lambda: _export_to_dot(text, handles))
        self.makers = _parse(text.getvalue())
        read = {name for maker in self.makers.values() for name in maker.inputs}
        ends = [name for name, maker in self.makers.items() if maker.label == "StopGradient"]
        self.names = [self.makers.pop(name).inputs[0] for name in ends if name not in read]

    def is_evaluated(self, position: int) -> bool:
        """Return whether the array at a position of `arrays` has been computed."""
        return self.names[position] not in self.makers

    def nearest(self, name: str, known: Container[str]) -> list[str]:
        """Return the arrays among `known` that `name` is computed from with none between."""
        found: list[str] = []
        seen, stack = {name}, [name]
        while stack:
            maker = self.makers.get(stack.pop())
            for source in maker.inputs if maker else ():
                if source not in seen:
                    seen.add(source)
                    (found if source in known else stack).append(source)
        return found

    def repeated(self, name: str, known: Container[str]) -> str | None:
        """Return the nearest array among `known` of which `name` is only a new handle."""
        while (maker := self.makers.get(name)) and maker.label in _HANDLES:
            if len(maker.outputs) > 1:
                break
            if (name := maker.inputs[-1]) in known:
                return name
        return None


def _parse(text: str) -> dict[str, Primitive]:
    makers = {}
    for number, label, source, output in _LINE.findall(text):
        if number:
            primitive = Primitive(int(number), label)
        elif source:
            primitive.inputs.append(source)
        else:
            primitive.outputs.append(output)
            makers[output] = primitive
    return makers

"""Lines up MLX's graph after fusion with its graph before.

A fused kernel's name lists its primitives in the order of a depth-first walk from its last output,
and its inputs come in the order of that walk too. So we walk the unfused graph and, at each array,
try both readings: inside the kernel, or an input of it.
"""

from collections.abc import Container
from typing import NamedTuple

from mlxnan.graph.dag import Dag, Primitive

FUSED = "Compiled"
_NO_OPS = ("Copy", "StopGradient")
_MOST_GUESSES = 20_000  # for one kernel; it stays unmatched after that


class _Walk(NamedTuple):
    todo: tuple[tuple[str, bool], ...]  # an array, and whether its operands are done
    rest: str  # of the kernel's name
    inside: tuple[str, ...]
    inputs: tuple[str, ...]


class Matcher:
    """Matches two graphs. `taps` are arrays of `before` that the real trace does not have."""

    def __init__(self, before: Dag, after: Dag, taps: Container[str]) -> None:
        self.before, self.after = before, after
        self._source: dict[str, str] = {}
        self._form: dict[str, int] = {}  # equal for arrays that the simplifier may have merged
        for name, maker in before.makers.items():
            if maker.label in _NO_OPS or name in taps:
                self._source[name] = self._skip(maker.inputs[0])
            else:
                forms = (self._form.get(self._skip(i)) for i in maker.inputs)
                self._form[name] = hash((maker.label, maker.outputs.index(name), *forms))

    def kernels(self, ends: list[tuple[str, str]]) -> dict[Primitive, list[str]]:
        """Return the unfused arrays that each kernel computes. `ends` pairs up the outputs."""
        found: dict[Primitive, list[str]] = {}
        seen: set[Primitive] = set()
        stack = [(self._skip(before), after) for before, after in ends]
        while stack:
            before, after = stack.pop()
            old, new = self.before.makers.get(before), self.after.makers.get(after)
            if old is None or new is None or new in seen:
                continue
            if not new.label.startswith(FUSED):
                seen.add(new)
                stack += zip(map(self._skip, old.inputs), new.inputs, strict=False)
            elif after == new.outputs[-1] and (walk := self._read(new, before)):
                seen.add(new)
                found[new] = list(walk.inside)
                stack += zip(walk.inputs, self._computed_inputs(new), strict=True)
        return found

    def _skip(self, name: str) -> str:
        return self._source.get(name, name)

    def _computed_inputs(self, kernel: Primitive) -> list[str]:
        """Return the inputs but for constants and arguments, which cannot be told apart."""
        return [name for name in kernel.inputs if name in self.after.makers]

    def _read(self, kernel: Primitive, root: str) -> _Walk | None:
        inputs = [self.after.makers[name] for name in self._computed_inputs(kernel)]
        guesses = [self._enter(_Walk((), kernel.label.removeprefix(FUSED), (), ()), root)]
        for _ in range(_MOST_GUESSES):
            if not guesses:
                break
            walk = guesses.pop()
            if walk.todo:
                guesses += self._steps(walk, inputs)
            elif not walk.rest and len(walk.inputs) == len(inputs):
                return walk
        return None

    def _enter(self, walk: _Walk, name: str) -> _Walk:
        operands = [self._skip(i) for i in self.before.makers[name].inputs]
        first = tuple((i, False) for i in operands if i in self.before.makers)
        return walk._replace(todo=(*first, (name, True), *walk.todo))

    def _steps(self, walk: _Walk, inputs: list[Primitive]) -> list[_Walk]:
        """Return the ways to go on, the likeliest last."""
        (name, operands_done), *todo = walk.todo
        walk, label = walk._replace(todo=tuple(todo)), self.before.makers[name].label
        if operands_done:
            fits = walk.rest.startswith(label)
            done = walk._replace(rest=walk.rest[len(label) :], inside=(*walk.inside, name))
            return [done] if fits else []
        met = (*walk.inside, *walk.inputs)
        steps = [walk] if any(self._form[other] == self._form[name] for other in met) else []
        # MLX gives a kernel its own copy of a broadcast, sometimes twice.
        if name in met and label != "Broadcast":
            return steps
        if label in walk.rest:
            steps.append(self._enter(walk, name))
        if len(walk.inputs) < len(inputs) and _may_make(inputs[len(walk.inputs)], label):
            steps.append(walk._replace(inputs=(*walk.inputs, name)))
        return steps


def _may_make(maker: Primitive, label: str) -> bool:
    if not maker.label.startswith(FUSED):
        return maker.label == label
    return maker.label.endswith(label) if len(maker.outputs) == 1 else label in maker.label

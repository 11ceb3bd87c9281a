"""One run of a model as a tree of module calls, and what is needed of a model to make one."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from mlxnan.core.source import Frame
from mlxnan.porting.values import Shape, Value

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Key = tuple[str, int]


@dataclass(eq=False)
class Call:
    """One call of a module."""

    path: str  # "" for the model itself
    number: int  # how often the module was called before
    module: Any
    parent: "Call | None"
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    children: list["Call"] = field(default_factory=list)
    drew: bool = False  # it, or a module that it called, drew random numbers
    stack: tuple[Frame, ...] = ()
    arguments: Arguments = field(default_factory=lambda: ((), {}))  # to call it again

    @property
    def key(self) -> Key:
        """What names this call in every run."""
        return self.path, self.number

    def walk(self) -> Iterator["Call"]:
        """Yield this call and all below it, in the order that they began."""
        yield self
        for child in self.children:
            yield from child.walk()

    def lineage(self) -> list["Call"]:
        """Return this call and those around it, the innermost first."""
        return [self, *(self.parent.lineage() if self.parent else ())]

    def common_caller(self, other: "Call") -> "Call":
        """Return the innermost call that holds both."""
        around = other.lineage()
        return next(call for call in self.lineage() if call in around)


Pairs = dict[Key, Call]  # for a call of the port, that of the reference


class Trace:
    """Builds the tree of a run. Given an earlier call, it numbers the calls as they were then."""

    def __init__(self, random_state: Callable[[], Hashable], again: Call | None = None) -> None:
        self.calls: list[Call] = []
        self.error: Exception | None = None  # that ended the run
        self._random_state = random_state
        self._open: list[tuple[Call, Hashable]] = []
        earlier = reversed(list(again.walk())) if again else ()
        self._counts = Counter({call.path: call.number for call in earlier})

    @property
    def root(self) -> Call:
        return self.calls[0]

    def enter(self, path: str, module: Any, inputs: list[Value]) -> Call:
        parent = self._open[-1][0] if self._open else None
        call = Call(path, self._counts[path], module, parent, inputs)
        self._counts[path] += 1
        self.calls.append(call)
        if parent is not None:
            parent.children.append(call)
        self._open.append((call, self._random_state()))
        return call

    def leave(self, outputs: list[Value]) -> None:
        call, before = self._open.pop()
        call.outputs, call.drew = outputs, self._random_state() != before


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer, which is only copied when it is read. A quantized one is unpacked."""

    shape: Shape
    dtype: str
    read: Callable[[], np.ndarray]
    bits: int | None = None


class Model(Protocol):
    """A model of either framework. No method leaves it changed."""

    root: Any
    modules: dict[str, Any]
    evaluates: bool  # set it to run the model as after `eval()`

    def signature_of(self) -> Callable[..., Any]:
        """Return the function whose parameters are the model's."""

    def converted(self, leaf: Any, data: np.ndarray) -> Any:
        """Return the array that the model takes for an argument, whose values are `data`."""

    def trace(self, arguments: Arguments, raises: bool = False) -> Trace:
        """Run the model. An exception is kept in the trace, unless `raises` is set."""

    def weights(self, module: Any) -> dict[str, Weight]:
        """Return a module's own weights."""

    def coarse_products(self) -> bool:
        """Return whether float32 products have only float16's digits here, as with TF32."""


def parts(tree: Any) -> list[tuple[Any, Any]]:
    """Return the keys and items of a tuple, list, mapping or record. A module has none."""
    if callable(tree):
        return []
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, tuple | list):
        return list(enumerate(tree))
    if dataclasses.is_dataclass(tree):
        return [(each.name, getattr(tree, each.name, None)) for each in dataclasses.fields(tree)]
    return list(vars(tree).items()) if isinstance(tree, SimpleNamespace) else []


def leaves(tree: Any, kind: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each array of a class that is not empty, with the nearest name above it."""
    if isinstance(tree, kind):
        if 0 not in tree.shape:
            yield name, tree
        return
    for key, item in parts(tree):
        yield from leaves(item, kind, key if isinstance(key, str) else name)


def replaced(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Change what `leaves` yields. All but tuples change in place, as a callee may append to it."""
    if isinstance(tree, kind):
        return tree if 0 in tree.shape else change(tree)
    items = [(key, item, replaced(item, kind, change)) for key, item in parts(tree)]
    changed = [(key, new) for key, old, new in items if new is not old]
    if changed and isinstance(tree, tuple):
        news = [new for _, _, new in items]
        return type(tree)(*news) if hasattr(tree, "_fields") else tuple(news)
    for key, new in changed:
        if isinstance(tree, MutableMapping | list):
            tree[key] = new
        elif not isinstance(tree, Mapping):
            object.__setattr__(tree, key, new)
    return tree

"""Wraps single functions of MLX for the rest of the process, as a plan asks.

A wrapper stays outside the stand-ins of a recording, so what is recorded is the changed call.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mlxnan.graph.functions import Function
from mlxnan.patch import type_slots

Wrap = Callable[[Function], Function]


@dataclass
class _Override:
    owner: Any
    attribute: str
    wrap: Wrap
    inner: Any = None

    def put(self) -> None:
        self.inner = vars(self.owner)[self.attribute]
        self.set(self.wrap(self.inner))

    def set(self, value: Any) -> None:
        with type_slots.mutable([self.owner]):
            setattr(self.owner, self.attribute, value)


_of_ops: list[_Override] = []


def wrap_op(owner: Any, attribute: str, wrap: Wrap) -> None:
    """Wrap a function of `mlx.core`, or a method of `mx.array`."""
    override = _Override(owner, attribute, wrap)
    override.put()
    _of_ops.append(override)


def wrap_method(owner: type, attribute: str, wrap: Callable[[Any], Any]) -> None:
    """Wrap a method or a property of a class that is written in Python, and so has no stand-in."""
    setattr(owner, attribute, wrap(vars(owner)[attribute]))


@contextmanager
def lifted() -> Iterator[None]:
    """Take the wrappers of ops off for a block, in which stand-ins come or go."""
    for override in reversed(_of_ops):
        override.set(override.inner)
    try:
        yield
    finally:
        for override in _of_ops:
            override.put()

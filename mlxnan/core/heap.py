"""Finds the objects of a type on Python's heap."""

import gc
import itertools
import operator
import sys
import weakref
from collections.abc import Iterable
from typing import Any


def instances(base: type, among: list[Any] | None = None) -> list[Any]:
    """Return the objects of a type and of its subclasses, by default from the whole heap.

    It runs no Python for each object, which would be slow, and would wake lazy proxies.
    """
    objects = gc.get_objects() if among is None else among
    kinds = set(map(id, _kinds(base)))  # a metaclass may have a hash of its own
    if len(kinds) == 1:
        are_of_it = map(operator.is_, map(type, objects), itertools.repeat(base))
    else:
        are_of_it = map(kinds.__contains__, map(id, map(type, objects)))
    return list(itertools.compress(objects, are_of_it))


def _kinds(base: type) -> list[type]:
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return kinds


def references_to(base: type) -> int:
    """Count the references to a class and its subclasses, of which each instance holds one."""
    return sum(map(sys.getrefcount, _kinds(base)))


class InstanceCache:
    """Lists the instances of a class again and again, and seldom searches the whole heap.

    What was made since the last `add` is among the collector's young objects, unless a collection
    has moved them on. The class's reference count tells whether any from before is missing.
    """

    def __init__(self, base: type) -> None:
        self._base = base
        self._known: list[weakref.ref[Any]] = []
        self._other_references: int | None = None
        self._marker: list[None] | None = None  # as old as the last `add`

    def add(self, made: Iterable[Any]) -> None:
        """Take note of the instances that were made since the last `all`."""
        self._known = [each for each in self._known if each() is not None]
        self._known += map(weakref.ref, made)
        self._marker = []

    def all(self) -> dict[int, weakref.ref[Any]]:
        """Return a reference to each instance, by its id."""
        found = self._known_and_young()
        if found is None or references_to(self._base) - len(found) != self._other_references:
            found = {id(each): each for each in instances(self._base)}
            self._other_references = references_to(self._base) - len(found)
        self._known, self._marker = list(map(weakref.ref, found.values())), None
        return dict(zip(found, self._known, strict=True))

    def _known_and_young(self) -> dict[int, Any] | None:
        young = gc.get_objects(0) + gc.get_objects(1) if self._marker is not None else []
        if not any(map(operator.is_, young, itertools.repeat(self._marker))):
            return None
        known = (reference() for reference in self._known)
        every = *known, *instances(self._base, young)
        return {id(each): each for each in every if each is not None}

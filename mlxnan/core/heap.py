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

    It looks among those that it knows and among the young objects. The class's reference count
    tells whether these are all.
    """

    def __init__(self, base: type) -> None:
        self._base = base
        self._known: list[weakref.ref[Any]] = []
        self._other_references: int | None = None

    def add(self, made: Iterable[Any]) -> None:
        """Take note of new instances, which may be old objects by the next call."""
        self._known = [each for each in self._known if each() is not None]
        self._known += map(weakref.ref, made)

    def all(self) -> dict[int, weakref.ref[Any]]:
        """Return a reference to each instance, by its id."""
        young = instances(self._base, gc.get_objects(0) + gc.get_objects(1))
        known = (reference() for reference in self._known)
        found = {id(each): each for each in (*known, *young) if each is not None}
        if references_to(self._base) - len(found) != self._other_references:
            found = {id(each): each for each in instances(self._base)}
            self._other_references = references_to(self._base) - len(found)
        self._known = list(map(weakref.ref, found.values()))
        return dict(zip(found, self._known, strict=True))

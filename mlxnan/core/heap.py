"""Finds the objects of a type on Python's heap."""

import gc
import itertools
import operator
from typing import Any


def instances(base: type) -> list[Any]:
    """Return the objects of a type and of its subclasses.

    It runs no Python for each object, which would be slow, and would wake lazy proxies.
    """
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    objects = gc.get_objects()
    found: list[Any] = []
    for kind in kinds:
        are_of_it = map(operator.is_, map(type, objects), itertools.repeat(kind))
        found += itertools.compress(objects, are_of_it)
    return found

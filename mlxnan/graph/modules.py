"""Names for `nn.Module` instances, which do not know their own."""

import sys
import weakref
from dataclasses import dataclass
from typing import Any

from mlxnan.core import heap
from mlxnan.core.weak import WeakKeys

_ROOTS: "WeakKeys[Any, _Root]" = WeakKeys()


def module_type() -> type | None:
    """Return `nn.Module`, or None if the program has not imported it and so has no modules."""
    return getattr(sys.modules.get("mlx.nn"), "Module", None)


class _Root:
    """The outermost module on a call stack, which may still be part of a larger one."""

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)
        self.paths: dict[int, tuple[weakref.ref[Any], ModulePath]] = {}
        self._owner: tuple[str, str | None] | None = None

    def owner(self) -> tuple[str, str | None]:
        """Return its name in the largest live module that holds it, and the class of that."""
        if self._owner is None:  # it takes a search of the heap
            self._owner = _name_in_largest_owner(self.module())
        return self._owner

    def path_to(self, module: Any) -> "ModulePath":
        known = self.paths.get(id(module))
        if known is None or known[0]() is not module:
            self.paths = {key: entry for key, entry in self.paths.items() if entry[0]() is not None}
            root: Any = self.module()
            # A module that the root only borrows has no name in it, and is a root of its own.
            own = "", _root(module)
            found = {id(part): (part, (name, self)) for name, part in root.named_modules()}
            for key, (part, (name, owner)) in ({id(module): (module, own)} | found).items():
                self.paths[key] = weakref.ref(part), ModulePath(name, owner, type(part).__name__)
        return self.paths[id(module)][1]


@dataclass(frozen=True, slots=True)
class ModulePath:
    """A module, by its place under the outermost module that was being called."""

    relative: str
    root: _Root
    class_name: str

    def name(self, attribute: str = "") -> str:
        """Return the dotted path from the top-level model, which itself has the empty one."""
        return ".".join(filter(None, (self.root.owner()[0], self.relative, attribute)))

    def model_class(self) -> str | None:
        """Return the top-level model's class: "*" in a capture, and None if it has been freed."""
        return "*" if self.root is _NO_ROOT else self.root.owner()[1]


def path_of(module: Any, outermost: Any) -> ModulePath:
    """Return the path of a module that is being called, directly or not, by `outermost`."""
    return _root(outermost).path_to(module)


def named(name: str, class_name: str) -> ModulePath:
    """Make the path of a module that no longer exists, as in a capture."""
    return ModulePath(name, _NO_ROOT, class_name)


def _root(module: Any) -> _Root:
    return _ROOTS[module] if module in _ROOTS else _ROOTS.setdefault(module, _Root(module))


def _name_in_largest_owner(module: Any) -> tuple[str, str | None]:
    base = module_type()
    if module is None or base is None:
        return "", None
    best = (0, "", type(module).__name__)
    for owner in heap.instances(base):
        parts = owner.named_modules()
        kind = type(owner).__name__
        best = max([best, *((len(parts), name, kind) for name, part in parts if part is module)])
    return best[1:]


_NO_ROOT = _Root(set())  # which is freed at once, and so has no name

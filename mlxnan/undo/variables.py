"""Finds the program's arrays by where it keeps them: in variables, modules and optimizers."""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import mlx.core as mx

from mlxnan.containment import suppressed
from mlxnan.core.source import frames, is_own_frame, module_of
from mlxnan.graph.modules import module_type
from mlxnan.graph.trees import Path

# A long container is searched only if it starts with an array, and a longer one is a data set.
_LONG, _LONGEST, _DEEPEST = 128, 4096, 24
_PLAIN = frozenset({int, float, str, bool, bytes, type(None), type, ModuleType})
_NOT_THE_PROGRAM = sys.stdlib_module_names | {"_pytest", "pluggy", "IPython", "ipykernel"}
_TOKENIZERS = "mlx_lm.tokenizer_utils", "transformers.tokenization_utils_base"


class Variables:
    """The arrays that this thread's frames can reach now, by path.

    A path starts at a variable, as its code and name, or at a module or an optimizer, as its id.
    """

    def __init__(self, captured: Any = None, owners: Iterable[Any] = ()) -> None:
        """Also search a compiled function's `captured` state, and some earlier `owners`."""
        self.arrays: dict[Path, mx.array] = {}
        self.optimizers: dict[int, Any] = {}
        self._module = module_type() or ()
        self._optimizer = getattr(sys.modules.get("mlx.optimizers"), "Optimizer", ())
        self.owners: dict[int, Any] = {}  # the modules and optimizers at which paths start
        self._open: set[int] = set()
        for owner, variables in _namespaces():
            self._add([((owner, name), value) for name, value in variables], ())
        self._add([("captured", captured)], ())
        found = len(self.owners)
        self._add(enumerate(owners), ())  # as after the function that trained them has returned
        self.is_current = len(self.owners) == found

    def _add(self, items: Iterable[tuple[Any, Any]], path: Path, in_module: bool = False) -> None:
        for key, value in items:
            # Not isinstance, which would wake a lazy proxy.
            if (kind := type(value)) in _PLAIN:
                continue
            if issubclass(kind, mx.array):
                self.arrays[(*path, key)] = value
            elif id(value) not in self._open and len(self._open) < _DEEPEST:
                self._open.add(id(value))
                self._enter(value, (*path, key), in_module)
                self._open.remove(id(value))

    def _enter(self, value: Any, path: Path, in_module: bool) -> None:
        kind = type(value)
        is_module, is_optimizer = issubclass(kind, self._module), issubclass(kind, self._optimizer)
        if is_optimizer or (is_module and not in_module):
            if id(value) in self.owners:
                return
            self.owners[id(value)] = value
            path = (id(value),)
        if is_optimizer:
            self.optimizers[id(value)] = value
            self._add(list(vars(value).items()), path)
        elif is_module:
            self._add(list(dict.items(value)), path, True)
        elif not issubclass(kind, (dict, list, tuple)):
            self._add(_attributes(value), path)
        elif len(value) <= _LONGEST:
            items = list(dict.items(value) if issubclass(kind, dict) else enumerate(value))
            found = len(self.arrays)
            self._add(items[:1], path, in_module)
            if len(items) <= _LONG or len(self.arrays) > found:
                self._add(items[1:], path, in_module)


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """Return what one of the program's own objects or closures holds."""
    kind, found = type(value), []
    if kind is FunctionType:
        if value.__closure__ and _is_the_programs(value.__module__):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__, strict=True):
                with suppressed(ValueError):  # it is empty
                    found.append((name, cell.cell_contents))
    elif kind is SimpleNamespace or (
        not issubclass(kind, type) and _is_the_programs(kind.__module__)
    ):
        if kind.__dictoffset__:
            found += object.__getattribute__(value, "__dict__").items()
        for name, slot in vars(kind).items() if hasattr(kind, "__slots__") else ():
            if inspect.ismemberdescriptor(slot):
                with suppressed(AttributeError):
                    found.append((name, slot.__get__(value)))
    return found


@functools.cache
def _is_the_programs(module: object) -> bool:
    """Return whether a module may keep training state: it is no library, or one built on MLX."""
    package = str(module).partition(".")[0]
    if package in _NOT_THE_PROGRAM or package in ("mlxnan", "mlx"):
        return False
    names = getattr(sys.modules.get(str(module)), "__dict__", {})
    return "site-packages" not in str(names.get("__file__")) or any(x is mx for x in names.values())


def _namespaces() -> Iterator[tuple[object, list[tuple[str, Any]]]]:
    """Yield the variables of the program's frames and of their modules, outermost first."""
    seen: set[int] = set()
    for frame in reversed(list(frames(sys._getframe()))):
        if is_own_frame(frame) or module_of(frame).partition(".")[0] in _NOT_THE_PROGRAM:
            continue
        names = frame.f_globals
        if id(names) not in seen and "site-packages" not in frame.f_code.co_filename:
            seen.add(id(names))
            yield id(names), [item for item in list(names.items()) if str(item[0])[:2] != "__"]
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            found = _locals(frame)
            if module_of(frame).partition(".")[0] == "mlx":  # whose names the user does not know
                found = [item for item in found if issubclass(type(item[1]), module_type() or ())]
            yield frame.f_code, found


def _locals(frame: FrameType) -> list[tuple[str, Any]]:
    variables = frame.f_locals
    found = list(variables.items())
    # Before Python 3.13 the frame keeps this copy, which would hold the old weights.
    if type(variables) is dict and sys.getrefcount(variables) <= 3 and frame.f_trace is None:
        variables.clear()
    return found


def name_of(path: Path) -> str | None:
    """Return a name such as "batch.0", if the path starts at a variable."""
    return ".".join(map(str, (path[0][1], *path[1:]))) if type(path[0]) is tuple else None


def tokenizer() -> Any:
    """Return a tokenizer of mlx-lm or transformers that a variable holds, the innermost first."""
    values = [value for _, variables in _namespaces() for _, value in variables]
    of_them = (v for v in values[::-1] if any(k.__module__ in _TOKENIZERS for k in type(v).__mro__))
    return next((value for value in of_them if hasattr(value, "decode")), None)

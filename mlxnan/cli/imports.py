"""Gives the program its own `statistics.py`, and mlxnan the standard one, in one process.

`sys.modules` is the program's. A module of ours whose name the program's path gives to another
file is kept aside, and put back only while mlxnan imports, or a library that works for it.

This file imports only what is built into Python, because any other name may be the user's.
"""

import _thread
import builtins
import os
import sys
from _frozen_importlib_external import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from importlib.machinery import ModuleSpec
    from types import FrameType
    from typing import Any

_LIBRARIES = sys.stdlib_module_names | {"numpy", "rich", "pygments", "_frozen_importlib"}
_SHARED = ("mlx", "mlxnan", "__main__", "__mp_main__")
# What these import, they import for the program.
_FOR_THE_PROGRAM = ("mlxnan.cli.target", "mlxnan.cli.import_hook")

_own_path: list[str] = []  # Python's own folders, then those of PYTHONPATH
_installed: list[str] = []  # the former
_followed: list[str] = []  # `sys.path` as it was last looked at
_loaded: set[str] = set()  # top-level names that a plain run would not have imported yet
_at_start: set[str] = set()  # what Python had loaded by itself
_aside: "dict[str, Any]" = {}
_origins: dict[str, str | None] = {}  # on our own path
_importing: set[int] = set()  # the threads that are in an import of ours
_swap = _thread.RLock()
_originals: "list[tuple[Any, str, Any]]" = []


def keep_apart(first_path: list[str] | None = None) -> None:
    """Take charge of imports. Until `follow_path` is called, all of them are ours.

    `first_path` is what `sys.path` was before the program began, if it has begun.
    """
    given = {os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p}
    path = first_path or sys.path[0 if getattr(sys.flags, "safe_path", False) else 1 :]
    _installed[:] = [entry for entry in path if entry not in given]
    _own_path[:] = _installed + [entry for entry in path if entry not in _installed]
    names = list(sys.modules)  # in the order in which their imports ended
    start = names.index("site" if "site" in names else "__main__") + 1
    if first_path is None:
        _loaded.update(name for name in names[start:] if "." not in name)
    _at_start.update(name.partition(".")[0] for name in names[:start] if name != "__main__")
    _importing.add(_thread.get_ident())
    finders: list[Any] = sys.meta_path
    finders.insert(finders.index(PathFinder), _Finder)
    import importlib

    for owner, name in ((builtins, "__import__"), (importlib, "import_module")):
        _originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, _Switch(getattr(owner, name)))


def end() -> None:
    """Give Python its own functions back, before it takes this module apart."""
    for owner, name, original in _originals:
        if isinstance(getattr(owner, name), _Switch):
            setattr(owner, name, original)
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _Finder]


def follow_path() -> None:
    """Put aside our modules whose names `sys.path` now gives to the program's own files."""
    if not _own_path:
        return
    _importing.discard(_thread.get_ident())
    has_begun, _followed[:] = bool(_followed), sys.path
    if clashing := set(filter(_is_taken, list(_loaded))):
        _put_aside(clashing - _used_by_the_program() if has_begun else clashing)


def programs_spec(name: str, folder: str) -> "ModuleSpec | None":
    """Return what `python -m name` would find in `folder`, without importing it."""
    import importlib.util

    return PathFinder.find_spec(name, [folder]) or importlib.util.find_spec(name)


class _Finder:
    """Finds our top-level modules where Python installed them."""

    @staticmethod
    def find_spec(name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if path is not None or name in _SHARED or _thread.get_ident() not in _importing:
            return None
        theirs = PathFinder.find_spec(name)
        own = theirs if _is_shared(name, theirs) else PathFinder.find_spec(name, _own_path)
        if own is None and theirs is not None and theirs.submodule_search_locations is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)  # an optional one
        _loaded.add(name)
        return own


class _Switch:
    """Stands for a function that imports, and chooses by who calls it.

    `__call__` is a property so that no frame of ours is on the stack while the program imports:
    it would show in tracebacks, and shift the `stacklevel` of warnings.
    """

    def __init__(self, original: "Callable[..., Any]") -> None:
        self.__wrapped__ = original
        self.__module__, self.__doc__ = original.__module__, original.__doc__

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> str:
        return self.__wrapped__.__name__

    @property
    def __call__(self) -> "Callable[..., Any]":
        if not sys.path or _thread.get_ident() in _importing:
            return self.__wrapped__
        if _importing and _swap.acquire(timeout=5):  # not for good: it may wait for our module
            _swap.release()
        if sys.path != _followed:
            follow_path()
        return self._for_us if _is_ours(sys._getframe().f_back) else self.__wrapped__

    def _for_us(self, name: str, *args: "Any", **kwargs: "Any") -> "Any":
        module, top = sys.modules.get(name), name.partition(".")[0]
        is_from_c = args[2:3] == ([],)  # which then looks in `sys.modules` for itself
        if is_from_c and (module is not None or top in _aside):
            return module or self.__wrapped__(name, *args, **kwargs)
        is_relative = bool(args[3:4] and args[3])
        if module is not None and not is_relative and top not in _aside and not _is_theirs(top):
            return self.__wrapped__(name, *args, **kwargs)
        return _with_our_modules(lambda: self.__wrapped__(name, *args, **kwargs))


def _is_ours(frame: "FrameType | None") -> bool:
    """Return whether the nearest frame that is not a library's belongs to mlxnan."""
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        top = name.partition(".")[0]
        if top == "mlxnan":
            return name not in _FOR_THE_PROGRAM
        if top not in _LIBRARIES or not frame.f_code.co_filename.startswith(("<", *_installed)):
            return False
        frame = frame.f_back
    return False


def _with_our_modules(load: "Callable[[], Any]") -> "Any":
    names = {name for name in list(sys.modules) if "." not in name and _is_theirs(name)}
    is_locked = bool(names or _aside) and _swap.acquire(timeout=5)
    _importing.add(_thread.get_ident())
    theirs, known = _take(names), set(_loaded)
    back = {name for name in _aside if "." not in name}
    sys.modules.update(_aside)
    _aside.clear()
    try:
        return load()
    finally:
        _put_aside(names | back | set(filter(_is_taken, _loaded - known)))
        sys.modules.update(theirs)
        _importing.discard(_thread.get_ident())
        if is_locked:
            _swap.release()


def _put_aside(names: set[str]) -> None:
    """Hide our modules. A package's parts stay if the program has none, for C code to find."""
    for name in names:
        _loaded.discard(name)
        spec = PathFinder.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            _aside.update(_take({name}))
        elif name in sys.modules:
            _aside[name] = sys.modules.pop(name)


def _take(names: set[str]) -> "dict[str, Any]":
    """Take modules out of `sys.modules`, and with a package its parts."""
    packages = {name for name in names if "__path__" in _namespace(sys.modules.get(name))}
    taken = [n for n in list(sys.modules) if n in names or n.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in taken}


def _is_shared(name: str, theirs: "ModuleSpec | None") -> bool:
    """Return whether it is the program's numpy, which is ours too: a process can load one."""
    is_package = theirs is not None and theirs.submodule_search_locations is not None
    return name == "numpy" and is_package and theirs is not None and theirs.has_location


def _is_taken(name: str) -> bool:
    """Return whether the program would get another file than our module of this name."""
    own = _namespace(sys.modules.get(name)).get("__spec__")
    if name in _SHARED or own is None or not own.has_location:  # built in or frozen comes first
        return False
    theirs = PathFinder.find_spec(name)
    is_other = theirs is not None and theirs.has_location and theirs.origin != own.origin
    return is_other and not _is_shared(name, theirs)


def _is_theirs(name: str) -> bool:
    """Return whether the module in `sys.modules` is not the installed one of that name."""
    spec = _namespace(sys.modules.get(name)).get("__spec__")
    if name in _SHARED or not getattr(spec, "has_location", False) or _is_shared(name, spec):
        return False
    if name not in _origins:
        _origins[name] = getattr(PathFinder.find_spec(name, _installed), "origin", None)
    return _origins[name] not in (None, getattr(spec, "origin", None))


def _used_by_the_program() -> set[str]:
    """Return the names of our modules that the program has imported too, before its path changed.

    It goes by what modules hold, because importing a loaded module leaves no other trace.
    """
    modules = {name: module for name, module in dict(sys.modules).items() if not _is_left(name)}
    specs = {name: _namespace(module).get("__spec__") for name, module in modules.items()}
    files = [name for name, spec in specs.items() if getattr(spec, "has_location", False)]
    tops = {name.partition(".")[0] for name in files} | {"__main__"}
    used = tops - _loaded - _at_start - {"mlxnan"}
    waiting = set(used)
    while waiting:
        parts = [module for name, module in modules.items() if name.partition(".")[0] in waiting]
        waiting = ({top for part in parts for top in _sources(part)} & _loaded) - used
        used |= waiting
    return used


def _is_left(name: str) -> bool:
    """Return whether it is a part of a package of ours that was put aside without its parts."""
    top, dot, _ = name.partition(".")
    return bool(dot) and top in _aside and "__path__" not in _namespace(sys.modules.get(top))


def _sources(module: object) -> "Iterator[str]":
    for value in list(_namespace(module).values()):
        if issubclass(type(value), type(sys)):
            yield str(_namespace(value).get("__name__")).partition(".")[0]
        elif issubclass(type(value), (type, type(_sources))):
            yield str(value.__module__).partition(".")[0]


def _namespace(module: object) -> "dict[str, Any]":
    """Return a module's attributes without waking it, if it is lazy."""
    is_module = issubclass(type(module), type(sys))
    return object.__getattribute__(module, "__dict__") if is_module else {}

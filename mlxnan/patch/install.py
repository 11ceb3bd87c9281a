"""Puts stand-ins into MLX for as long as any thread needs them, and takes them out again."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxnan import compat
from mlxnan.failures import warn_once
from mlxnan.patch import bindings, overrides, type_slots
from mlxnan.patch.stand_ins import STAND_INS, Handler, StandIn, method

# These hold settings. Any other submodule of `mlx.core` is taken to hold ops.
_NOT_OPS = ("config", "cuda", "metal")
_OTHER_METHODS = (
    "FunctionExporter.__call__",
    *(f"custom_function.{name}" for name in ("__call__", "vjp", "jvp", "vmap")),
)
_ABSENT = object()
_lock = threading.RLock()
_users = 0
_installed = ExitStack()


class Interceptor(NamedTuple):
    """What a patched MLX sends its calls to. A process has one, since stand-ins are shared."""

    handler_for: Callable[[str], Handler | None]  # by a name of the API; None leaves it alone
    transformed_call: Handler  # of what `grad`, `vmap` and the like return, which is args[0]
    kernel_call: Handler  # of a custom kernel or imported function that is older than the patch
    before_read: Callable[[mx.array], None]  # as numpy asks for an array's buffer
    is_active: Callable[[], object]  # true if this thread's next call is of interest


@contextmanager
def patched(interceptor: Interceptor) -> Iterator[None]:
    """Send the MLX calls of every thread to `interceptor` for a block. Blocks may overlap."""
    global _users
    try:
        with _lock:
            _users += 1
            if _users == 1:
                with overrides.lifted():
                    _install(interceptor, _installed)
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                with overrides.lifted():
                    _installed.close()


def _install(interceptor: Interceptor, undo: ExitStack) -> None:
    replacements = _replacements(interceptor)
    # First, so that it does not find the originals that we keep below.
    try:
        undo.callback(bindings.rebind(list(STAND_INS.values())))
    except Exception as error:  # their calls will count as unseen
        warn_once("finding functions that were imported from MLX", error)
    undo.enter_context(type_slots.mutable(owner for owner, _, _ in replacements))
    for owner, attribute, stand_in in replacements:
        if type_slots.is_immutable(owner):  # its calls will count as unseen, with the warning below
            continue
        if (current := vars(owner).get(attribute, _ABSENT)) is not stand_in:
            undo.callback(_put, owner, attribute, current)
            setattr(owner, attribute, stand_in)
    try:
        undo.callback(type_slots.install(interceptor.is_active, interceptor.before_read))
    except RuntimeError as error:
        warn_once("watching mx.array() and numpy", error)
    try:
        undo.enter_context(type_slots.intercepting_kernels(interceptor.kernel_call))
    except Exception as error:  # their calls will count as unseen
        warn_once("finding custom kernels", error)


def _put(owner: Any, attribute: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(owner, attribute)
    else:
        setattr(owner, attribute, value)


def _namespaces() -> Iterator[tuple[str, ModuleType]]:
    yield "", mx
    for name, value in list(vars(mx).items()):
        is_submodule = isinstance(value, ModuleType) and value.__name__ == f"{mx.__name__}.{name}"
        if is_submodule and name not in _NOT_OPS:
            yield f"{name}.", value


def callables() -> Iterator[tuple[str, Any, str]]:
    """Yield the name, owner and attribute of each function, method and property of MLX's API."""
    for prefix, module in _namespaces():
        for attribute, value in list(vars(module).items()):
            if callable(value) and not isinstance(value, type) and attribute[0] != "_":
                yield prefix + attribute, module, attribute
    for attribute, value in list(vars(mx.array).items()):
        if (callable(value) or isinstance(value, property)) and attribute != "__new__":
            yield f"array.{attribute}", mx.array, attribute
    for name in _OTHER_METHODS:
        kind, _, attribute = name.partition(".")
        yield name, getattr(mx, kind), attribute


@functools.cache
def _replacements(interceptor: Interceptor) -> list[tuple[Any, str, Any]]:
    """List each owner and attribute to patch, with the stand-in to put there."""
    found = []
    stand_in: Any
    for name, owner, attribute in callables():
        real, handler = vars(owner)[attribute], interceptor.handler_for(name)
        if handler is None:
            continue
        if not isinstance(owner, type):
            stand_in = STAND_INS.setdefault(id(real), StandIn(name, real, handler))
            if attribute == getattr(real, "__name__", None):
                stand_in.op = name
        elif isinstance(real, property):
            stand_in = property(method(name, real.__get__, handler), doc=real.__doc__)
        else:
            stand_in = method(name, real, handler)
        found.append((owner, attribute, stand_in))
    if "__array__" not in vars(mx.array) and (read := interceptor.handler_for("array.__array__")):
        found.append((mx.array, "__array__", method("array.__array__", _to_numpy, read)))
    kind = compat.transformed_type()
    call = method("transformed", vars(kind)["__call__"], interceptor.transformed_call)
    return [*found, (kind, "__call__", call)]


def _to_numpy(array: mx.array, dtype: Any = None, copy: bool | None = None) -> Any:
    mx.eval(array)
    return np.array(memoryview(array), dtype=dtype)

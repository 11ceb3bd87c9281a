"""Records the calls of custom kernels and imported functions that were made before the patch.

A kernel may be held where nothing can be swapped, as in a `functools.cache` or a local variable. So
the object itself is changed: without its vectorcall pointer, Python calls it through its type's
`__call__`. Every other function of MLX has the same type, keeps its pointer, and is not slowed.
"""

import ctypes
import gc
import itertools
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx

from mlxnan.record import calls
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.stand_ins import method
from mlxnan.record.type_slots import FLAGS, HAVE_VECTORCALL, field, layout_is_known, mutable

_FUNCTION: Any = type(mx.eval)
_VECTORCALL_OFFSET = 4  # its position in a type, as `type_slots` counts them
_Vectorcall = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.py_object, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
)


def maker_of(function: Any) -> str | None:
    """The name of the MLX call that made a function, told by its signature and its docstring."""
    if function.__name__:
        return None
    signature, doc, _ = function.__nb_signature__[0]
    if signature == "def (*args, **kwargs) -> tuple":
        return "import_function"
    if "output_shapes" in signature and "threadgroup" in signature:
        return "fast.cuda_kernel" if "CUDA" in (doc or "") else "fast.metal_kernel"
    return None


def _existing() -> list[Any]:
    """Return all functions of MLX's type. It runs no Python on the way, and leaves no cycle."""
    objects = gc.get_objects()
    is_function = map(operator.is_, map(type, objects), itertools.repeat(_FUNCTION))
    return list(itertools.compress(objects, is_function))


def _call(pointer: int, function: Any, args: Args, kwargs: Kwargs) -> Any:
    values, names = (*args, *kwargs.values()), tuple(kwargs)
    stack = (ctypes.c_void_p * len(values))(*map(id, values))
    return _Vectorcall(pointer)(function, stack, len(args), id(names) if names else None)


@contextmanager
def recorded() -> Iterator[None]:
    """Make each one that exists now an opaque call, for a block."""
    found = [(function, name) for function in _existing() if (name := maker_of(function))]
    if not found:
        yield
        return
    places = [_pointer_in(function) for function, _ in found]
    pointers = {id(f): place.value or 0 for (f, _), place in zip(found, places, strict=True)}

    def direct(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(pointers[id(function)], function, args, kwargs)

    def opaque(recorder: Any, name: str, real: Any, args: Args, kwargs: Kwargs) -> Any:
        return calls.opaque(recorder, name, args[0], args[1:], kwargs)

    stand_ins = {id(function): method(name, direct, opaque) for function, name in found}
    usual = vars(_FUNCTION)["__call__"]

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return stand_ins.get(id(function), usual)(function, *args, **kwargs)

    with ExitStack() as undo:
        undo.callback(_set_call, usual)
        _set_call(call)
        for place in places:
            undo.callback(setattr, place, "value", place.value)
            place.value = None
        yield


def _pointer_in(function: Any) -> ctypes.c_void_p:
    offset = field(_VECTORCALL_OFFSET, _FUNCTION).value if layout_is_known() else None
    if not offset:
        raise RuntimeError("this Python lays out its functions in a way that mlxnan does not know")
    return ctypes.c_void_p.from_address(id(function) + offset)


def _set_call(call: Any) -> None:
    """Python 3.12 and later end a type's fast calls when its `__call__` is set. We keep them."""
    shortcut = _FUNCTION.__flags__ & HAVE_VECTORCALL
    with mutable([_FUNCTION]):
        _FUNCTION.__call__ = call
    field(FLAGS, _FUNCTION).value = _FUNCTION.__flags__ | shortcut

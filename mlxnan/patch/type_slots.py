"""Changes to CPython's type slots, for the calls that replacing an attribute does not intercept.

`mx.array(...)` goes through the type's `tp_vectorcall` and skips `__init__`, and numpy reads an
array through `bf_getbuffer`. A proxy class and wrappers around numpy would also catch them, but
would break `type(x) is mx.array`, pickling, and libraries that know numpy's functions by identity.
In older versions of MLX, a call of a transformed function skips `__call__` in the same way.
From Python 3.15 on, MLX's types refuse new attributes until a flag of theirs is cleared.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx

from mlxnan import compat
from mlxnan.core import heap, interrupts
from mlxnan.patch.stand_ins import Handler, method

_GetBuffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_WORD = ctypes.sizeof(ctypes.c_void_p)
# Positions in CPython's PyTypeObject, in words after tp_name. They are the same from 3.8 on.
_BASICSIZE, _VECTORCALL_OFFSET, _AS_BUFFER, _FLAGS, _BASE, _VECTORCALL = 1, 4, 17, 18, 29, 47
_IMMUTABLE, _HAVE_VECTORCALL = 1 << 8, 1 << 11


def field(position: int, kind: type = mx.array) -> ctypes.c_void_p:
    """Return a writable view of one word of a type object."""
    return ctypes.c_void_p.from_address(id(kind) + object.__basicsize__ + _WORD * (1 + position))


def layout_is_known() -> bool:
    """Return whether this Python lays out type objects as the positions above say."""
    found = [field(position).value for position in (_BASICSIZE, _FLAGS, _BASE)]
    return found == [mx.array.__basicsize__, mx.array.__flags__, id(mx.array.__base__)]


def is_immutable(owner: object) -> bool:
    """Return whether `owner` is a type that refuses new attributes."""
    return isinstance(owner, type) and bool(owner.__flags__ & _IMMUTABLE)


@contextmanager
def mutable(owners: Iterable[object]) -> Iterator[None]:
    """Let the types among `owners` take attributes for a block, if their layout is known."""
    types = {owner for owner in owners if isinstance(owner, type)}
    kinds = list(filter(is_immutable, types)) if layout_is_known() else []
    try:
        for kind in kinds:
            field(_FLAGS, kind).value = kind.__flags__ & ~_IMMUTABLE
        yield
    finally:
        for kind in kinds:
            field(_FLAGS, kind).value = kind.__flags__ | _IMMUTABLE


_real_get_buffer: Callable[[mx.array, int, int], int]
_is_active: Callable[[], object]
_before_read: Callable[[mx.array], None]


@interrupts.entered_without_signals
def _get_buffer(array: mx.array, view: int, flags: int) -> int:
    try:
        try:
            interrupts.raise_undelivered()  # numpy asks twice
            _before_read(array)
            return _real_get_buffer(array, view, flags)
        except Exception as error:
            # Unintercepted, `__array__` fails by itself, and a kept error would come too late.
            if not _is_active() and not interrupts.is_interrupt(error):
                return -1
            raise
    except BaseException as error:
        # ctypes cannot pass it on. numpy tries `__array__` next, which raises it.
        interrupts.undelivered.error = error
        return -1


_GET_BUFFER = _GetBuffer(_get_buffer)


def install(
    is_active: Callable[[], object], before_read: Callable[[mx.array], None]
) -> Callable[[], None]:
    """Intercept `mx.array(...)`, buffer reads and transformed calls, and return the undoing."""
    global _real_get_buffer, _is_active, _before_read
    if not layout_is_known():
        raise RuntimeError("this Python lays out its types in a way that mlxnan does not know")
    _is_active, _before_read = is_active, before_read
    call = field(_VECTORCALL)
    get_buffer = ctypes.c_void_p.from_address(field(_AS_BUFFER).value or 0)
    earlier = call.value, get_buffer.value
    _real_get_buffer = _GetBuffer(get_buffer.value or 0)
    call.value, get_buffer.value = None, ctypes.cast(_GET_BUFFER, ctypes.c_void_p).value
    transformed = compat.transformed_type()
    flags, shortcut = field(_FLAGS, transformed), transformed.__flags__ & _HAVE_VECTORCALL
    flags.value = transformed.__flags__ & ~shortcut

    def undo() -> None:
        flags.value = transformed.__flags__ | shortcut
        call.value, get_buffer.value = earlier

    return undo


_FUNCTION: Any = type(mx.eval)
_Vectorcall = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.py_object, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
)


def maker_of(function: Any) -> str | None:
    """Name the MLX call that made a function, by its signature and its docstring."""
    if function.__name__:
        return None
    signature, doc, _ = function.__nb_signature__[0]
    if signature == "def (*args, **kwargs) -> tuple":
        return "import_function"
    if "output_shapes" in signature and "threadgroup" in signature:
        return "fast.cuda_kernel" if "CUDA" in (doc or "") else "fast.metal_kernel"
    return None


def _call(pointer: int, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values, names = (*args, *kwargs.values()), tuple(kwargs)
    stack = (ctypes.c_void_p * len(values))(*map(id, values))
    return _Vectorcall(pointer)(function, stack, len(args), id(names) if names else None)


# The kernels of the last search, by the number of references that their type had. We hold them,
# so another can appear only with another reference.
_last_search: dict[int, list[tuple[Any, str]]] = {}


def _is_made(function: Any) -> bool:
    """Return whether a call of MLX made a function. Its own have a name, or take no arguments."""
    return not function.__name__ and not function.__nb_signature__[0][0].startswith("def ()")


def _kernels() -> list[tuple[Any, str]]:
    """Return each custom kernel and imported function, with the name of what made it."""
    if (found := _last_search.get(heap.references_to(_FUNCTION))) is not None:
        return found
    _last_search.clear()
    unnamed = [(each, maker_of(each)) for each in heap.instances(_FUNCTION) if _is_made(each)]
    found = [(each, name) for each, name in unnamed if name]
    # The others have arrays, or the program's closures, and must stay free to go.
    if all(name and name != "import_function" for _, name in unnamed):
        _last_search[heap.references_to(_FUNCTION)] = found
    return found


@contextmanager
def intercepting_kernels(handler: Handler) -> Iterator[None]:
    """Send the calls of existing custom kernels and imported functions to `handler`, for a block.

    One may be held where nothing can be swapped, as in a `functools.cache` or a local variable. So
    the object itself is changed: without its vectorcall pointer, Python calls it through its type's
    `__call__`. Every other function of MLX has the same type, keeps its pointer, and is not slowed.
    """
    found = _kernels()
    if not found:
        yield
        return
    places = [_pointer_in(function) for function, _ in found]
    pointers = {id(f): place.value or 0 for (f, _), place in zip(found, places, strict=True)}

    def direct(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(pointers[id(function)], function, args, kwargs)

    stand_ins = {id(function): method(name, direct, handler) for function, name in found}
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
    shortcut = _FUNCTION.__flags__ & _HAVE_VECTORCALL
    with mutable([_FUNCTION]):
        _FUNCTION.__call__ = call
    field(_FLAGS, _FUNCTION).value = _FUNCTION.__flags__ | shortcut

"""Ways into MLX that setting an attribute does not close.

`mx.array(...)` goes through the type's `tp_vectorcall` and skips `__init__`, and numpy reads an
array through `bf_getbuffer`. A proxy class and wrappers around numpy would also catch them, but
would break `type(x) is mx.array`, pickling, and libraries that know numpy's functions by identity.
In older versions of MLX, a call of a transformed function skips `__call__` in the same way.
From Python 3.15 on, MLX's types refuse new attributes until a flag of theirs is cleared.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlxnan import compat
from mlxnan.core import interrupts
from mlxnan.record import evaluations
from mlxnan.record.state import active, paused

_GetBuffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_WORD = ctypes.sizeof(ctypes.c_void_p)
# Positions in CPython's PyTypeObject, in words after tp_name. They are the same from 3.8 on.
_BASICSIZE, _AS_BUFFER, FLAGS, _BASE, _VECTORCALL = 1, 17, 18, 29, 47
_IMMUTABLE, HAVE_VECTORCALL = 1 << 8, 1 << 11


def field(position: int, kind: type = mx.array) -> ctypes.c_void_p:
    return ctypes.c_void_p.from_address(id(kind) + object.__basicsize__ + _WORD * (1 + position))


def layout_is_known() -> bool:
    found = [field(position).value for position in (_BASICSIZE, FLAGS, _BASE)]
    return found == [mx.array.__basicsize__, mx.array.__flags__, id(mx.array.__base__)]


def is_immutable(owner: object) -> bool:
    return isinstance(owner, type) and bool(owner.__flags__ & _IMMUTABLE)


@contextmanager
def mutable(owners: Iterable[object]) -> Iterator[None]:
    """Let the types among `owners` take attributes for a block, if their layout is known."""
    types = {owner for owner in owners if isinstance(owner, type)}
    kinds = list(filter(is_immutable, types)) if layout_is_known() else []
    try:
        for kind in kinds:
            field(FLAGS, kind).value = kind.__flags__ & ~_IMMUTABLE
        yield
    finally:
        for kind in kinds:
            field(FLAGS, kind).value = kind.__flags__ | _IMMUTABLE


_real_get_buffer: Callable[[mx.array, int, int], int]


@_GetBuffer  # type: ignore[untyped-decorator]
@interrupts.entered_without_signals
def _get_buffer(array: mx.array, view: int, flags: int) -> int:
    try:
        try:
            interrupts.raise_undelivered()  # numpy asks twice
            if (recorder := active()) is not None:
                with paused():
                    evaluations.evaluate(recorder, [array], lambda: mx.eval(array))
            return _real_get_buffer(array, view, flags)
        except Exception as error:
            # Outside a recording `__array__` fails by itself, and a kept error would come too late.
            if active() is None and not interrupts.is_interrupt(error):
                return -1
            raise
    except BaseException as error:
        # ctypes cannot pass it on. numpy tries `__array__` next, which raises it.
        interrupts.undelivered.error = error
        return -1


def install() -> Callable[[], None]:
    """Close these ways, and return what opens them again."""
    global _real_get_buffer
    if not layout_is_known():
        raise RuntimeError("this Python lays out its types in a way that mlxnan does not know")
    call = field(_VECTORCALL)
    get_buffer = ctypes.c_void_p.from_address(field(_AS_BUFFER).value or 0)
    earlier = call.value, get_buffer.value
    _real_get_buffer = _GetBuffer(get_buffer.value or 0)
    call.value, get_buffer.value = None, ctypes.cast(_get_buffer, ctypes.c_void_p).value
    transformed = compat.transformed_type()
    flags, shortcut = field(FLAGS, transformed), transformed.__flags__ & HAVE_VECTORCALL
    flags.value = transformed.__flags__ & ~shortcut

    def undo() -> None:
        flags.value = transformed.__flags__ | shortcut
        call.value, get_buffer.value = earlier

    return undo

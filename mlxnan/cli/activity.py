"""Tells from a thread's stack whether it waits for another thread, or writes a file."""

import dis
import io
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType

_WAITS = {"wait", "join", "_wait_for_tstate_lock", "_shutdown"}
_C_WAITS = {"get", "acquire"}  # of a `SimpleQueue` and of a lock, which have no frame
_FILES = (io.IOBase, zipfile.ZipFile, tarfile.TarFile)


def frames(innermost: FrameType | None) -> Iterator[FrameType]:
    while innermost is not None:
        yield innermost
        innermost = innermost.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_in_script(innermost: FrameType | None) -> bool:
    """Is it the main thread, before the program's last line?"""
    return any(module_of(frame) == "mlxnan.cli.target" for frame in frames(innermost))


def is_in_mlx(innermost: FrameType) -> bool:
    return any(module_of(frame).startswith("mlxnan.record.") for frame in frames(innermost))


def waits(innermost: FrameType) -> bool:
    """Is it in a call that only another thread, or a timeout, can end?"""
    if module_of(innermost) == "threading":
        return innermost.f_code.co_name in _WAITS
    code = list(dis.get_instructions(innermost.f_code))
    line = [part for part in code if part.offset <= innermost.f_lasti]
    methods = [part.argval for part in line if part.opname in ("LOAD_METHOD", "LOAD_ATTR")]
    loads = [part for part in line if part.opname.startswith(("LOAD_", "CALL"))]
    return bool(methods) and methods[-1] in _C_WAITS and _is_last_callee(loads, methods[-1])


def _is_last_callee(instructions: list[dis.Instruction], name: str) -> bool:
    """Is the running call the first one since `name` was looked up?"""
    since = max(i for i, part in enumerate(instructions) if part.argval == name)
    return not any(part.opname.startswith("CALL") for part in instructions[since:-1])


def has_timeout(innermost: FrameType) -> bool:
    timeout = innermost.f_locals.get("timeout") if module_of(innermost) == "threading" else None
    return timeout is not None and timeout >= 0


def holds_a_file(innermost: FrameType) -> bool:
    """Does a variable on its stack hold a file that is open for writing?"""
    values = [value for frame in frames(innermost) for value in list(frame.f_locals.values())]
    return any(issubclass(type(value), _FILES) and _is_being_written(value) for value in values)


def _is_being_written(file: object) -> bool:
    with suppress(AttributeError, OSError, ValueError):
        if isinstance(file, io.IOBase):
            return file.writable() and file.fileno() > 2
        inner = vars(file).get("fp") or vars(file).get("fileobj")
        return inner is not None and _is_being_written(inner)
    return False

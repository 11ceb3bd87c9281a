"""Sets the status of a process that is already ending."""


def set_status(status: int) -> None:
    """Have the process end with `status`, after all that Python does as it shuts down.

    An exit handler of Python's has only `os._exit`, which would leave files unflushed and archives
    unfinished. One of C's runs later, and may call `exit` again.
    """
    import ctypes

    libc = ctypes.PyDLL(None)
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(status), None)

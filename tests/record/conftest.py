import ctypes

import mlx.core as mx
import pytest

_NO_FUSE = 2  # of MLX's C++ `CompileMode`, which Python cannot set


@pytest.fixture
def unfused():
    """MLX traces, simplifies and caches as usual, but builds no kernel, which takes a second."""
    library = ctypes.CDLL(mx.__file__)
    set_mode = getattr(library, "_ZN3mlx4core16set_compile_modeENS0_11CompileModeE", None)
    if set_mode is None:
        pytest.skip("this build of MLX does not export set_compile_mode")
    set_mode(_NO_FUSE)
    yield
    mx.enable_compile()

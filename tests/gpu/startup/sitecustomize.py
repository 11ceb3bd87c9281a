"""Python runs this at start-up when its folder is on PYTHONPATH, and so picks a child's device."""

import os

if os.environ.get("DEFAULT_TO_CPU"):
    import mlx.core as mx

    mx.set_default_device(mx.cpu)
elif library := os.environ.get("SIMULATED_GPU"):
    import ctypes

    ctypes.CDLL(library).install()

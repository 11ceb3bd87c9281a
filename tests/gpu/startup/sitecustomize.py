"""Python runs this at start-up when its folder is on PYTHONPATH, so children get the GPU too."""

import os

if library := os.environ.get("SIMULATED_GPU"):
    import ctypes

    ctypes.CDLL(library).install()

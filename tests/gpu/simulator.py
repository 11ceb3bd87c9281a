"""Building the simulated GPU. `python simulator.py ARGUMENT...` runs Python on it."""

import ctypes
import hashlib
import importlib.metadata
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
EMULATOR = HERE.parent / "checks"
MLX_VERSION = "0.32.5"

# The functions of mlx::core that simulator.cpp calls or replaces.
FUNCTIONS = [
    "cpu::eval",
    "cpu::new_stream",
    "cpu::new_thread_unsafe_stream",
    "gpu::device_count",
    "gpu::device_info",
    "gpu::eval",
    "gpu::finalize",
    "gpu::is_available",
    "gpu::new_stream",
    "gpu::new_thread_unsafe_stream",
    "gpu::synchronize",
    "metal::device_info",
    "metal::is_available",
]


def why_unavailable():
    """Why the simulator cannot run here, or None."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the simulated GPU needs x86-64 Linux"
    if (found := importlib.metadata.version("mlx")) != MLX_VERSION:
        return f"the simulated GPU needs MLX {MLX_VERSION}, and this is {found}"
    return None


def variables():
    """The environment variables that put a new Python process on the simulated GPU."""
    paths = filter(None, [str(HERE / "startup"), os.environ.get("PYTHONPATH")])
    return {"SIMULATED_GPU": str(_library()), "PYTHONPATH": os.pathsep.join(paths)}


class Counts(NamedTuple):
    """The work on the GPU's streams."""

    primitives: int  # each is a launch, unless it only makes a view
    scans: int  # the launches of mlxnan's own kernels
    waits: int  # evaluations, each of which a real GPU takes a round trip for


def counts_of(work):
    """What `work()` asks of the simulated GPU, which this process must be on."""
    before, after = (ctypes.c_long * 3)(), (ctypes.c_long * 3)()
    library = ctypes.CDLL(os.environ["SIMULATED_GPU"])
    library.count(before)
    work()
    library.count(after)
    return Counts(*(now - then for now, then in zip(after, before, strict=True)))


def _library():
    """The simulator's shared library, which is built again when what it is made from changes."""
    mlx = Path(importlib.metadata.distribution("mlx").locate_file("mlx"))
    sources = [HERE / "simulator.cpp", HERE / "simulator.py"]
    sources += [EMULATOR / name for name in ("building.py", "launcher.cpp", "shim.h")]
    key = hashlib.sha256(b"".join([bytes(mlx), *(path.read_bytes() for path in sources)]))
    library = HERE.parents[1] / "build" / "gpu" / key.hexdigest()[:16] / "simulator.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        _build(mlx, library)
    return library


def _build(mlx, library):
    settings = {
        **_offsets(mlx / "lib" / "libmlx.so"),
        "KERNEL_FOLDER": str(library.parent),
        "BUILD_KERNEL": shlex.join([sys.executable, "-I", str(EMULATOR / "building.py")]),
    }
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        lines = [f"#define {name} {json.dumps(value)}\n" for name, value in settings.items()]
        Path(folder, "settings.h").write_text("".join(lines))
        built = Path(folder, library.name)
        command = ["g++", "-std=c++20", "-O1", "-fPIC", "-shared", HERE / "simulator.cpp"]
        command += [f"-I{folder}", f"-I{mlx}/include", f"-L{mlx}/lib", f"-Wl,-rpath,{mlx}/lib"]
        subprocess.run([*command, "-lmlx", "-o", built], check=True)
        built.replace(library)


def _offsets(libmlx):
    """Where each function starts in the library, under a name such as GPU_EVAL."""
    table = subprocess.check_output(["nm", "--demangle", "--defined-only", libmlx], text=True)
    offsets = {}
    for offset, kind, symbol in (line.split(maxsplit=2) for line in table.splitlines()):
        name, _, arguments = symbol.replace("[abi:cxx11]", "").partition("(")
        # What follows the arguments marks a part of the function, such as a lambda.
        if kind in "tT" and arguments.partition(")")[2] == "":
            offsets[name] = int(offset, 16)
    return {name.replace("::", "_").upper(): offsets[f"mlx::core::{name}"] for name in FUNCTIONS}


if __name__ == "__main__":
    if reason := why_unavailable():
        sys.exit(reason)
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | variables())

"""Building a kernel's text with g++. `python building.py LIBRARY` reads the text from stdin."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LAUNCHER = Path(__file__).with_name("launcher.cpp")
# Without the last two, kernels in different libraries can share their threadgroup memory.
COMPILE = ["g++", "-std=c++14", "-O1", "-shared", "-fPIC", "-Wno-attributes"]
COMPILE += ["-fno-gnu-unique", "-fvisibility=hidden"]


class KernelError(Exception):
    """The kernel would not build or run on Metal."""


def build(text, library):
    """Write a shared library whose `launch` runs the kernel. It appears whole or not at all."""
    assert shutil.which("g++"), "the emulator needs g++"
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        Path(folder, "kernel.h").write_text(text + _caller(text))
        command = [*COMPILE, f"-I{folder}", LAUNCHER, "-o", Path(folder, "kernel.so")]
        built = subprocess.run(command, capture_output=True, text=True)
        if built.returncode:
            raise KernelError(built.stderr)
        Path(folder, "kernel.so").replace(library)


def _caller(text):
    """C++ that calls the kernel with what the attributes in its signature ask for."""
    name, signature = re.search(r"\[\[kernel\]\] void (\w+)\(([^{]*)", text).groups()
    attributes = re.findall(r"\[\[(.*?)\]\]", signature)
    arguments = [re.sub(r"buffer\((\d+)\)", r"buffers[\1]", attribute) for attribute in attributes]
    return f"\nstatic void call_kernel() {{ {name}({', '.join(arguments)}); }}\n"


if __name__ == "__main__":
    build(sys.stdin.read(), Path(sys.argv[1]))

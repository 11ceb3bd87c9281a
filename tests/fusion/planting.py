"""Plants a fault in one of MLX's cached CPU kernels, as a miscompile would."""

import re
import subprocess
from pathlib import Path

import mlx.core as mx

from mlxnan import compat


def sources(temp):
    return sorted(compat.kernel_folder(temp).glob("*.cpp"))


def kernel_name(source):
    function = re.search(r'extern "C" +\{\s*void (\w+)', source.read_text()).group(1)
    return "Compiled" + "".join(re.findall(r"\d[IO]?((?:[A-Z][a-z]+)+(?:1p)?)", function))


def spoil(source):
    """Make every output of the kernel NaN. False if it has no float output."""
    text = source.read_text()
    start = text.rindex('extern "C"')
    floats = "|".join(re.findall(r"float tmp_(\w+) =", text[start:]))
    stores = rf"^(\s*(?:\*\w+\+\+|\w+\[i\]) = )tmp_(?:{floats});"
    body, count = re.subn(stores, r'\1__builtin_nanf("");', text[start:], flags=re.M)
    if count:
        source.write_text(text[:start] + body)
        include = Path(mx.__file__).parent / "include"
        library = source.with_name(f"lib{source.stem}.so")
        flags = ["-std=c++20", "-fPIC", "-shared", "-w", f"-I{include}"]
        subprocess.run(["g++", *flags, source, "-o", library], check=True)
    return bool(count)

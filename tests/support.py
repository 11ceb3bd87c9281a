"""What several test files need."""

import json
import linecache
import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlxnan
from mlxnan.backend import VERSION
from mlxnan.graph.trees import with_paths

PROGRESS = re.compile(r"mlxnan: .*, at replay [\d,]+\)\n?")
ON_GPU = mx.default_device().type == mx.gpu
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU; `pytest --gpu` simulates one")
needs_metal = pytest.mark.skipif(
    not mx.metal.is_available(), reason="needs Metal; `pytest --gpu` simulates it"
)
# The environment of a child whose default device is the CPU, beside a simulated or a real GPU.
ON_THE_CPU = {"DEFAULT_TO_CPU": "1", "PYTHONPATH": str(Path(__file__).parent / "gpu" / "startup")}


def needs_mlx(version, feature):
    """A mark that skips a test where MLX is too old to have what the test's program uses."""
    is_old = tuple(map(int, version.split("."))) > VERSION
    return pytest.mark.skipif(is_old, reason=f"before {version}, MLX lacks {feature}")


def source_of(place):
    """The source line that a report shows for a place."""
    return linecache.getline(place.frame.file, place.frame.line).strip()


def explain(function, *args):
    return mlxnan.explain(function, args)


def alarm(function, *args):
    """The report of the `NonFiniteError` that a call must raise."""
    with pytest.raises(mlxnan.NonFiniteError) as caught:
        function(*args)
    return caught.value.report


def bytes_of(array):
    """On the CPU's stream, which also takes float64."""
    return np.array(array.flatten(stream=mx.cpu).view(mx.uint8, stream=mx.cpu)).tobytes()


def bits(tree):
    """The bytes of every array in a tree, by path."""
    return {path: bytes_of(array) for path, array in with_paths(tree)}


def assert_trained_alike(tree, other, tolerance):
    """Two runs give equal bits on the CPU. A GPU adds up gradients in no fixed order."""
    arrays, others = dict(with_paths(tree)), dict(with_paths(other))
    assert arrays and arrays.keys() == others.keys()
    for path, array in arrays.items():
        if ON_GPU and mx.issubdtype(array.dtype, mx.floating):
            assert mx.allclose(array, others[path], atol=tolerance).item(), path
        else:
            assert bytes_of(array) == bytes_of(others[path]), path


def write(folder, source, name="program.py"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return path


def environment(changes=None):
    """The environment of a child. A PYTHONPATH among the changes goes before the inherited one."""
    changes = changes or {}
    paths = [env["PYTHONPATH"] for env in (changes, os.environ) if env.get("PYTHONPATH")]
    # Relative entries would point elsewhere from the child's folder.
    entries = [os.path.abspath(entry) for path in paths for entry in path.split(os.pathsep)]
    return os.environ | changes | {"PYTHONPATH": os.pathsep.join(entries)}


def python(folder, *args, env=None, timeout=900):
    """The finished process. Its stderr lacks the progress lines, which depend on the load."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=folder,
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    done.stderr = PROGRESS.sub("", done.stderr)
    return done


def bisect(folder, *args, env=None):
    """The finished process, and its JSON report if it wrote one."""
    path = folder / "report.json"
    done = python(folder, "-m", "mlxnan", "bisect", "--json", path, *args, env=env)
    return done, json.loads(path.read_text()) if path.exists() else None


@contextmanager
def raised_by_a_handler(kind):
    """Yield a function that sends a signal, whose handler's error must leave the block."""

    def handler(number, frame):
        raise kind("from the handler")

    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(kind, match="from the handler"):
            yield lambda *args: signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, earlier)

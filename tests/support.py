"""What several test files need."""

import json
import linecache
import os
import subprocess
import sys
import textwrap

import mlx.core as mx
import numpy as np
import pytest

import mlxnan
from mlxnan.backend import VERSION

ON_GPU = mx.default_device().type == mx.gpu
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU; `pytest --gpu` simulates one")
needs_metal = pytest.mark.skipif(
    not mx.metal.is_available(), reason="needs Metal; `pytest --gpu` simulates it"
)


def needs_mlx(version, feature):
    """A mark that skips a test where MLX is too old to have what the test's program uses."""
    is_old = tuple(map(int, version.split("."))) > VERSION
    return pytest.mark.skipif(is_old, reason=f"before {version}, MLX lacks {feature}")


def source_of(place):
    """The source line that a report shows for a place."""
    return linecache.getline(place.frame.file, place.frame.line).strip()


def explain(function, *args):
    return mlxnan.explain(function, args)


def bits(tree):
    """The bytes of every array in a tree, by path."""
    from mlxnan.graph.trees import with_paths

    return {
        path: np.array(array.reshape(-1).view(mx.uint8)).tobytes()
        for path, array in with_paths(tree)
    }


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


def python(folder, *args, env=None, timeout=240):
    return subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=folder,
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def bisect(folder, *args, env=None):
    """The finished process, and its JSON report if it wrote one."""
    path = folder / "report.json"
    done = python(folder, "-m", "mlxnan", "bisect", "--json", path, *args, env=env)
    return done, json.loads(path.read_text()) if path.exists() else None

"""Only `record/` changes MLX. The direction of imports is checked by `lint-imports`."""

import ast
import re
from pathlib import Path

import pytest
from support import python

import mlxnan

PACKAGE = Path(mlxnan.__file__).parent


def names_from_mlx(tree):
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            module = getattr(node, "module", None) or alias.name
            if module.partition(".")[0] in ("mlx", "mlx_lm"):
                yield alias.asname or alias.name.partition(".")[0]


def owner_changed_by(node):
    if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
        return node.value
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
        return node.args[0]
    return None


def patches(source):
    """The lines that set or delete an attribute of something imported from MLX."""
    tree = ast.parse(source)
    names = set(names_from_mlx(tree))
    owners = filter(None, map(owner_changed_by, ast.walk(tree)))
    return [owner.lineno for owner in owners if ast.unparse(owner).partition(".")[0] in names]


@pytest.mark.parametrize(
    "source",
    [
        "import mlx.core as mx\nmx.exp = abs",
        "import mlx.core\nsetattr(mlx.core.array, 'item', abs)",
        "from mlx import nn\ndel nn.Module.update",
    ],
)
def test_a_patch_is_noticed(source):
    assert patches(source) == [2]


def test_nothing_outside_record_patches_mlx():
    files = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "record"]
    found = {path: patches(path.read_text(encoding="utf-8")) for path in files}
    assert found and {path: lines for path, lines in found.items() if lines} == {}


def test_importing_any_module_patches_nothing():
    source = """
import importlib, pkgutil, mlx.core as mx, mlx.nn as nn
owners = mx, mx.fast, mx.random, mx.linalg, mx.fft, mx.distributed, mx.array, nn, nn.Module
ids = lambda: [{name: id(value) for name, value in vars(owner).items()} for owner in owners]
before = ids()
import mlxnan
for module in pkgutil.walk_packages(mlxnan.__path__, "mlxnan."):
    if module.name != "mlxnan.__main__":
        importlib.import_module(module.name)
print(ids() == before)
"""
    done = python(PACKAGE.parent, "-c", source)
    assert done.stdout == "True\n", done.stderr


def test_the_architecture_page_names_each_package_and_only_files_that_exist():
    root = Path(__file__).parents[1]
    page = (root / "docs/architecture.md").read_text(encoding="utf-8")
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", page))
    packages = {f"{path.parent.name}/" for path in PACKAGE.glob("*/__init__.py")}
    assert packages <= named
    assert [n for n in named if not (root / n).exists() and not any(PACKAGE.rglob(n))] == []

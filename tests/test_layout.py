"""The rules for the shape of the package. `lint-imports` checks its layers."""

import ast
import doctest
import graphlib
import re
from pathlib import Path

import mlx.core as mx
import pytest
from support import python

import mlxnan

PACKAGE = Path(mlxnan.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if "examples" not in path.relative_to(PACKAGE).parts
}


# First, because every `watch` looks through the heap, which `trees` fills.
@pytest.mark.parametrize("name", mlxnan.__all__)
def test_each_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, names = doctest.DocTestRunner(), {"mx": mx, "mlxnan": mlxnan}
    for test in doctest.DocTestFinder().find(getattr(mlxnan, name), name, globs=names):
        runner.run(test)
    assert runner.failures == 0
    assert runner.tries or isinstance(getattr(mlxnan, name), type)


@pytest.fixture(scope="module")
def trees():
    return {name: ast.parse(path.read_bytes()) for name, path in MODULES.items()}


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


def patches(tree):
    """The lines that set or delete an attribute of something imported from MLX."""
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
    assert patches(ast.parse(source)) == [2]


def test_nothing_outside_patch_patches_mlx(trees):
    outside = [name for name, path in MODULES.items() if path.parent != PACKAGE / "patch"]
    found = {name: patches(trees[name]) for name in outside}
    assert found and {name: lines for name, lines in found.items() if lines} == {}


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
    page = (root / "docs/internals/architecture.md").read_text(encoding="utf-8")
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", page))
    packages = {f"{path.parent.name}/" for path in PACKAGE.glob("*/__init__.py")}
    assert packages <= named
    assert [n for n in named if not (root / n).exists() and not any(PACKAGE.rglob(n))] == []


def imported_modules(tree, known):
    """The modules that a module imports anywhere: in functions and under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in known else node.module


def import_circle(trees):
    imports = {name: set(imported_modules(tree, trees)) - {name} for name, tree in trees.items()}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_an_import_circle_is_noticed():
    sources = {"p.a": "def f():\n from p import b", "p.b": "if TYPE_CHECKING:\n from p.a import f"}
    assert set(import_circle({name: ast.parse(text) for name, text in sources.items()})) == {
        *sources
    }


def test_no_module_is_in_an_import_circle(trees):
    assert import_circle(trees) is None


def is_boolean(node):
    if isinstance(node, ast.BoolOp):
        return all(map(is_boolean, node.values))
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not)
    name = ast.unparse(node.func if isinstance(node, ast.Call) else node).rpartition(".")[2]
    is_test = name in ("bool", "any", "all", "isinstance") or name.startswith(("is_", "has_"))
    return is_test or isinstance(node, ast.Compare)


def repeats_by_a_boolean(tree):
    """The lines that multiply a list, a tuple or a string by what is plainly a boolean."""
    products = [n for n in ast.walk(tree) if isinstance(n, ast.BinOp) and type(n.op) is ast.Mult]
    return [
        node.lineno
        for node in products
        for items, factor in [(node.left, node.right), (node.right, node.left)]
        if isinstance(items, ast.List | ast.Tuple | ast.JoinedStr)
        or isinstance(getattr(items, "value", None), str)
        if is_boolean(factor)
    ]


@pytest.mark.parametrize("source", ["[x] * bool(y)", "'s' * (n != 1)", "(not y) * (x,)"])
def test_multiplying_by_a_boolean_is_noticed(source):
    assert repeats_by_a_boolean(ast.parse(f"[x] * len(y)\n{source}")) == [2]


def test_nothing_is_multiplied_by_a_boolean(trees):
    found = {name: repeats_by_a_boolean(tree) for name, tree in trees.items()}
    assert {name: lines for name, lines in found.items() if lines} == {}


def test_each_package_explains_itself_in_more_than_a_line(trees):
    packages = [name for name, path in MODULES.items() if path.name == "__init__.py"]
    assert [name for name in packages if "\n" not in (ast.get_docstring(trees[name]) or "")] == []

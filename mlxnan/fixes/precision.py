"""The changes that give a part of the program, or all of it, another dtype."""

import re
from collections.abc import Iterator

import mlx.core as mx

from mlxnan.checks.dtypes import NARROW, dtype_name
from mlxnan.graph import ops, trees
from mlxnan.graph.modules import ModulePath
from mlxnan.graph.nodes import Call, Graph
from mlxnan.graph.ops import PRODUCTS
from mlxnan.graph.walk import Visit, walk
from mlxnan.replay.edits import Change, Scope, same_source, widener
from mlxnan.replay.interpreter import Run
from mlxnan.replay.tapped_run import TappedRun, op_name, operands

ALL_FLOAT32 = "everything in float32"
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def wider(tapped: TappedRun, path: list[int]) -> Iterator[Change]:
    """Ever more around the op at the start of the path in float32."""
    visit = tapped.taps[path[0]].visit
    assert visit is not None
    name, op = ops.display_name(visit.node), same_source(visit)
    if name not in ops.MOVES:
        yield _widened(f"{name} in float32, cast back", op, _everywhere)
    title, scope = _surroundings(tapped.graph, visit)
    if scope is not None:
        yield _widened(f"{title} in float32, cast back", scope, _everywhere)
    add = next((i for i in path if tapped.taps[i].is_computed and _is_add(tapped, i)), None)
    if add is not None and (last := _last_product_of_residual(tapped, add)):
        if add == path[0]:
            yield _widened("the residual in float32", op, _is_product)
        # Where the sum overflows first, what a later layer adds to it may be next.
        yield _with_residual(tapped.graph, last if add == path[0] else visit, op)
    yield _widened(f"{title} in float32, no cast back", scope or op, _nowhere)


def _is_add(tapped: TappedRun, i: int) -> bool:
    return op_name(tapped.taps[i]) == "add" and not tapped.taps[i].derivative


def _last_product_of_residual(tapped: TappedRun, add: int) -> Visit | None:
    """If the sum is `x + f(x)`, the last matrix product in `f`."""
    made = sorted(parent for i in operands(tapped, add) for parent in tapped.parents[i])
    if len(made) != 2:
        return None
    branch = tapped.descendants(made[:1], tapped.ancestors(made[1:], tapped.values)) - {made[0]}
    visits = (tapped.taps[i].visit for i in sorted(branch, reverse=True))
    return next((visit for visit in visits if visit and _is_product(visit)), None)


def _with_residual(graph: Graph, part: Visit, origin: Scope) -> Change:
    title, around = _surroundings(graph, part)
    scope = around or same_source(part)
    title = f"{title} and the residual in float32"
    return _widened(title, lambda visit: scope(visit) or origin(visit), _is_product)


def _everywhere(visit: Visit) -> bool:
    return True


def _nowhere(visit: Visit) -> bool:
    return False


def _is_product(visit: Visit) -> bool:
    """These hold the weights and take the time, so they are what a narrow dtype is for."""
    name = ops.display_name(visit.node)
    return name in PRODUCTS or name.startswith(("conv", "einsum", "fast.scaled_dot"))


def _surroundings(graph: Graph, visit: Visit) -> tuple[str, Scope | None]:
    """The op's module in every layer, or else its function."""
    site = visit.site
    if site.module is not None:
        title, paths = _in_every_layer(graph, site.module)
        prefixes = tuple(f"{path}." if path else "" for path in paths)

        def in_module(other: Visit) -> bool:
            module = other.site.module
            return module is not None and f"{module.name()}.".startswith(prefixes)

        return title or site.module.class_name, in_module
    frame = site.stack[-1] if site.stack else None
    if frame is None or frame.function == "<module>":
        return ops.display_name(visit.node), None
    function = frame.file, frame.qualified_name
    return (
        f"{frame.function}()",
        lambda other: any((f.file, f.qualified_name) == function for f in other.site.stack),
    )


def _in_every_layer(graph: Graph, module: ModulePath) -> tuple[str, set[str]]:
    """The modules of its class that have its place in other layers, and one name for them all."""
    pattern = _NUMBER.sub("*", module.name())
    end = pattern[pattern.rfind("*") :] if "*." in pattern and pattern[-1] != "*" else None
    used = (node.site.module for node in walk(graph.nodes))
    names = {other.name() for other in used if other and other.class_name == module.class_name}
    patterns = {name: _NUMBER.sub("*", name) for name in names}
    alike = {
        name for name, its in patterns.items() if its == pattern or (end and its.endswith(end))
    }
    if len(alike) == 1:
        return module.name(), alike
    return end if end and any(patterns[name] != pattern for name in alike) else pattern, alike


def _widened(title: str, scope: Scope, casts_back: Scope) -> Change:
    """Outside the scope float32 spreads, except into the ops that cast their operands back."""
    widen = widener(NARROW, mx.float32)

    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        if scope(visit) and ops.display_name(visit.node) != "view":
            return run(trees.map_leaves(widen, call))
        if casts_back(visit):
            given = zip(trees.split(call)[1], visit.node.inputs, strict=True)
            call = trees.fill(visit.node.template, (x.astype(var.dtype) for x, var in given))
        return run(call)

    is_local = casts_back is _everywhere
    return Change(title, hook, casts_back=is_local, fallback=not is_local)


def all_in(old: list[mx.Dtype], new: mx.Dtype) -> Change:
    """Each op casts its own operands, so that no second copy of the model is ever held."""
    convert = widener(old, new)

    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        return run(
            call if ops.display_name(visit.node) == "view" else trees.map_leaves(convert, call)
        )

    return Change(f"everything in {dtype_name(new)}", hook)

"""Writes a plan as plain MLX, for those who would rather change their model."""

import keyword
from collections.abc import Iterator

from mlxnan.core import precision_plan as plans
from mlxnan.core.precision_plan import Name, Plan

_WRAP = """\
def cast(tree, old, new):
    def leaf(x):
        is_old = isinstance(x, mx.array) and x.dtype == old
        return x.astype(new) if is_old else x
    return tree_map(leaf, tree)
"""
_INPUTS = """\
def cast_inputs(module, old, new):
    class Cast(type(module)):
        def __call__(self, *args, **kwargs):
            args, kwargs = cast((args, kwargs), old, new)
            return super().__call__(*args, **kwargs)
    module.__class__ = Cast
"""
_OUTPUTS = """\
def cast_outputs(module, old, new):
    class Cast(type(module)):
        def __call__(self, *args, **kwargs):
            return cast(super().__call__(*args, **kwargs), old, new)
    module.__class__ = Cast
"""
_OPTIMIZER = """\
def update(optimizer, model, grads):  # in place of optimizer.update
    old = model.trainable_parameters()
    wide = lambda tree: tree_map(lambda x: x.astype(mx.float32), tree)
    new = optimizer.apply_gradients(wide(grads), wide(old))
    model.update(tree_map(lambda a, b: a.astype(b.dtype), new, old))
"""


def lines(plan: Plan) -> Iterator[str]:
    """Yield Python that makes the plan's changes to `model`, with a comment for each mask."""
    kinds = {cast.kind for cast in plan.casts}
    helpers = {
        "from mlx.utils import tree_map\n": kinds or plan.optimizer,
        _WRAP: kinds,
        _INPUTS: kinds & {plans.FLOAT32, plans.INPUTS_BACK},
        _OUTPUTS: kinds & {plans.OUTPUTS_UP, plans.OUTPUTS_BACK},
        _OPTIMIZER: plan.optimizer,
    }
    for helper in filter(helpers.get, helpers):
        yield from helper.split("\n")
    up, back = f"mx.{plan.dtype}, mx.float32", f"mx.float32, mx.{plan.dtype}"
    statements = {
        plans.FLOAT32: ["{0}.set_dtype(mx.float32)", f"cast_inputs({{0}}, {up})"],
        plans.OUTPUTS_UP: [f"cast_outputs({{0}}, {up})"],
        plans.INPUTS_BACK: [f"cast_inputs({{0}}, {back})"],
        plans.OUTPUTS_BACK: [f"cast_outputs({{0}}, {back})"],
    }
    for model in plan.models():
        if len(plan.models()) > 1:
            yield f"# With the {model!a} as `model`:"
        for kind in plans.KINDS:
            for name in (name for name in plan.names(kind) if name[0] == model):
                yield from _for_each(name, statements[kind])
    for mask in sorted(plan.masks):
        where = ascii(f"{mask.function}() of {mask.file}")[1:-1]
        yield f"# In {where}, write {mask.new:g} for {mask.old:g}."


def _for_each(name: Name, statements: list[str]) -> Iterator[str]:
    """Yield statements about a module, in a loop for each `*` of its path."""
    expression, indent = "model", ""
    for part in name[1:]:
        if part == "*":
            yield f"{indent}for layer in {expression}:"
            expression, indent = "layer", indent + "    "
        elif part.isdecimal():
            expression += f"[{int(part)}]"
        else:
            is_plain = part.isidentifier() and not keyword.iskeyword(part)
            expression += f".{part}" if is_plain else f"[{part!a}]"
    yield from (indent + statement.format(expression) for statement in statements)

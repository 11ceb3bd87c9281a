"""Carries a plan out on a model: its weights, the casts around its modules, masks and optimizer."""

import functools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from threading import get_ident
from types import FunctionType
from typing import Any

import mlx.core as mx

from mlxnan.checks.dtypes import dtype_named
from mlxnan.core import precision_plan as plans
from mlxnan.core.precision_plan import Cast, MaskChange, Plan
from mlxnan.graph.functions import Function
from mlxnan.graph.modules import module_type
from mlxnan.patch import overrides
from mlxnan.planning import file
from mlxnan.planning.file import PlanError
from mlxnan.record import transform_probe
from mlxnan.record.state import paused
from mlxnan.report.words import did_you_mean, listed

ANY_MODEL = "*"  # in place of a class
_MARK = "_mlxnan_plan"
# For each change whose module was called: whether it has ever found an array to cast.
effects: dict[Cast, bool] = {}
used_masks: set[MaskChange] = set()
_masks: set[MaskChange] = set()
_optimizers: set[str] = set()


def apply_plan(model: Any, path: str | os.PathLike[str]) -> None:
    """Apply what `mlxnan plan` found to a model, in place.

    Call it after loading and quantizing, and before compiling. A plan's masks and its float32
    optimizer state hold for the whole process. Raises `ValueError`, and changes nothing, if the
    file is no plan or names a module that the model lacks.

    >>> import json, pathlib, mlx.nn as nn
    >>> plan = {"format": 1, "models": {"Sequential": {"float32": ["layers.1"]}}}
    >>> _ = pathlib.Path("plan.json").write_text(json.dumps(plan))
    >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    >>> model.set_dtype(mx.float16)
    >>> mlxnan.apply_plan(model, "plan.json")
    >>> model(mx.ones(2, mx.float16)).dtype
    mlx.core.float32
    """
    if not isinstance(model, module_type() or ()):
        raise TypeError(f"apply_plan needs an nn.Module, and got {type(model).__name__}")
    plan = file.read(path)
    keys = _parts_for(model, plan)
    changes = resolve(model, plan, keys)
    if misfit := lacking(model, plan, keys, {cast for casts in changes.values() for cast in casts}):
        raise PlanError(misfit)
    mark(model, plan, changes)
    replace_masks(plan)
    widen_optimizers(plan)


def _parts_for(model: Any, plan: Plan) -> list[str]:
    """Return the classes whose parts of a plan must fit a model. A lone part is for any class."""
    models, own = plan.models(), type(model).__name__
    if len(models) < 2:
        return models
    if own in models:
        return parts_naming(model, plan)
    if ANY_MODEL not in models:
        raise PlanError(f"the plan is for {' and '.join(models)}, and the model is a {own}")
    return [ANY_MODEL]


def parts_naming(model: Any, plan: Plan) -> list[str]:
    """Return the model's class if a plan has it, and `*` if that part names one of its modules."""
    return [
        key
        for key in plan.models()
        if key == type(model).__name__ or (key == ANY_MODEL and resolve(model, plan, [key]))
    ]


def resolve(model: Any, plan: Plan, keys: Collection[str]) -> dict[str, list[Cast]]:
    """Return the changes for each path of a model, from the plan's parts for the classes `keys`."""
    parts = {path: plans.name_of("", path)[1:] for path, _ in model.named_modules()}
    casts = [cast for cast in plan.casts if cast.name[0] in keys]
    found = {path: [c for c in casts if plans.matches(c.name[1:], parts[path])] for path in parts}
    return {path: casts for path, casts in found.items() if casts}


def lacking(model: Any, plan: Plan, keys: Collection[str], placed: set[Cast]) -> str | None:
    """Return the refusal of a plan, if it has a change for `keys` that could not be placed."""
    missing = sorted({plans.path_of(c.name) for c in plan.casts - placed if c.name[0] in keys})
    if not missing:
        return None
    hint = did_you_mean(missing[0], (path for path, _ in model.named_modules()))
    names = listed(f'"{path}"' for path in missing)
    return f"the plan names modules that this {type(model).__name__} lacks: {names}{hint}"


def mark(model: Any, plan: Plan, changes: dict[str, list[Cast]]) -> None:
    """Give modules their changes, in place of those from any earlier plan."""
    wanted: dict[int, dict[str, Cast]] = {}
    for path, module in (modules := model.named_modules()):  # one module may have several paths
        wanted.setdefault(id(module), {}).update({c.kind: c for c in changes.get(path, ())})
    for _, module in modules:
        if casts := wanted[id(module)]:
            if _MARK not in vars(module):
                kind: Any = type(module)
                object.__setattr__(module, "__class__", _subclass(kind))
            vars(module)[_MARK] = _Changes(plan.dtype, casts)
            widen_weights(module)
        elif vars(module).pop(_MARK, None):
            object.__setattr__(module, "__class__", type(module).__base__)


@dataclass
class _Changes:
    """What happens around the methods of one module."""

    dtype: str
    casts: dict[str, Cast]  # by kind
    callers: set[int] = field(default_factory=set)  # the threads that are inside the module

    def convert(self, kind: str, tree: Any) -> Any:
        if (cast := self.casts.get(kind)) is None:
            return tree
        half = dtype_named(self.dtype)
        is_up = kind in (plans.FLOAT32, plans.OUTPUTS_UP)
        converted = _cast(tree, half, mx.float32) if is_up else _cast(tree, mx.float32, half)
        effects[cast] = converted is not tree or effects.get(cast, False)
        return converted


def _cast(tree: Any, old: mx.Dtype, new: mx.Dtype) -> Any:
    """Return a tree with its arrays cast. A part with none to cast stays the same object."""
    if isinstance(tree, mx.array):
        return tree.astype(new) if tree.dtype == old else tree
    is_named = isinstance(tree, tuple) and hasattr(tree, "_fields")
    if not is_named and type(tree) not in (tuple, list, dict):
        return tree
    items = list(tree.values() if type(tree) is dict else tree)
    changed = [_cast(item, old, new) for item in items]
    if all(a is b for a, b in zip(items, changed, strict=True)):
        return tree
    if type(tree) is dict:
        return dict(zip(tree, changed, strict=True))
    return type(tree)(*changed) if is_named else type(tree)(changed)


def own_methods(kind: type) -> Iterator[str]:
    """Yield the names of the methods by which one class of modules may compute."""
    for name, value in vars(kind).items():
        is_inherited = hasattr(module_type(), name) or name.startswith("__")
        if isinstance(value, FunctionType) and (name == "__call__" or not is_inherited):
            yield name


@functools.cache
def _subclass(kind: type) -> type:
    """Return a class of the same name whose methods cast. Other instances pay nothing for it."""
    names = {name for base in kind.__mro__ for name in own_methods(base)}
    methods = {name: _casting(kind, name) for name in names}
    same = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, _MARK: None}
    return type(kind.__name__, (kind,), methods | same)


def is_ours(kind: type) -> bool:
    """Return whether a class is one that a plan has made."""
    return _MARK in vars(kind)


def _casting(kind: type, name: str) -> Function:
    @functools.wraps(getattr(kind, name))
    def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(module, getattr(kind, name), args, kwargs)

    return method


def around(module: Any, method: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a module's method with its casts, unless another of its methods is the caller."""
    changes: _Changes | None = vars(module).get(_MARK)
    if changes is None or (thread := get_ident()) in changes.callers:
        return method(module, *args, **kwargs)
    args, kwargs = changes.convert(plans.INPUTS_BACK, (args, kwargs))
    args, kwargs = changes.convert(plans.FLOAT32, (args, kwargs))
    traced = _half_weights(module) if widen_weights(module) else []
    try:
        changes.callers.add(thread)
        for holder, key, weight in traced:
            holder[key] = weight.astype(mx.float32)
        result = method(module, *args, **kwargs)
    finally:
        changes.callers.discard(thread)
        for holder, key, weight in traced:
            holder[key] = weight
    return changes.convert(plans.OUTPUTS_BACK, changes.convert(plans.OUTPUTS_UP, result))


def _half_weights(module: Any) -> list[tuple[Any, Any, mx.array]]:
    """Return the weights that a float32 module still has to cast, with where each is held."""
    changes: _Changes | None = vars(module).get(_MARK)
    if changes is None or plans.FLOAT32 not in changes.casts:
        return []
    half, found, holders = dtype_named(changes.dtype), [], [module]
    for holder in holders:
        for key, value in dict.items(holder) if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, dict | list):
                holders.append(value)
            elif isinstance(value, mx.array) and value.dtype == half:
                found.append((holder, key, value))
    return found


def widen_weights(module: Any) -> bool:
    """Store a float32 module's weights as float32, and return whether any had to be left.

    Those that a transform is tracing are left, since it puts its own arrays back as it ends.
    """
    left = False
    for holder, key, weight in _half_weights(module):
        with paused():
            in_transform = transform_probe.inside_transform()
            is_traced = in_transform and transform_probe.is_tracer(weight)
        left |= is_traced
        if not is_traced:
            holder[key] = weight.astype(mx.float32)
            if in_transform:  # or else a compiled function would cast it in every call
                mx.eval(holder[key])
    return left


def replace_masks(plan: Plan) -> None:
    """Have each op that a plan's masks name take the new number from their function."""
    for mask in sorted(plan.masks - _masks):
        _masks.add(mask)
        operator = plans.MASK_OPS[mask.op]
        methods = [f"__{variant}{operator}__" for variant in ("", "r", "i") if operator]
        for owner, name in [(mx, mask.op), *((mx.array, method) for method in methods)]:
            if name in vars(owner):
                overrides.wrap_op(owner, name, functools.partial(_replacing, mask))


def _replacing(mask: MaskChange, op: Function) -> Function:
    def is_old(value: Any) -> bool:
        return isinstance(value, float | int) and value == mask.old

    @functools.wraps(op, updated=())
    def replacing(*args: Any, **kwargs: Any) -> Any:
        if any(map(is_old, args)) or (kwargs and any(map(is_old, kwargs.values()))):
            caller = sys._getframe(1)
            while caller.f_back and caller.f_globals is globals():  # another mask's wrapper
                caller = caller.f_back
            code = caller.f_code
            if (os.path.basename(code.co_filename), code.co_name) == (mask.file, mask.function):
                used_masks.add(mask)
                args = tuple(mask.new if is_old(value) else value for value in args)
                kwargs = {key: mask.new if is_old(x) else x for key, x in kwargs.items()}
        return op(*args, **kwargs)

    return replacing


def widen_optimizers(plan: Plan) -> None:
    """Have all optimizers keep their state in float32, if the plan says so."""
    if not plan.optimizer or plan.dtype in _optimizers:
        return
    from mlx.optimizers import Optimizer
    from mlx.utils import tree_map

    _optimizers.add(plan.dtype)
    widen = functools.partial(_cast, old=dtype_named(plan.dtype), new=mx.float32)

    def init(real: Function) -> Callable[..., Any]:
        return lambda optimizer, parameters: real(optimizer, tree_map(widen, parameters))

    def apply_gradients(real: Function) -> Callable[..., Any]:
        def widened(optimizer: Any, gradients: Any, parameters: Any) -> Any:
            old = tree_map(lambda _, parameter: parameter, gradients, parameters)
            new = real(optimizer, tree_map(widen, gradients), tree_map(widen, old))
            return tree_map(lambda updated, parameter: updated.astype(parameter.dtype), new, old)

        return widened

    overrides.wrap_method(Optimizer, "init", init)
    overrides.wrap_method(Optimizer, "apply_gradients", apply_gradients)

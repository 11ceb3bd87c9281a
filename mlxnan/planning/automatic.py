"""Applies a plan to the models of an unchanged program, as each is first used.

A model is complete only then: until it runs, the program may load, quantize or wrap its modules.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from mlxnan.core.precision_plan import Cast, Plan, path_of
from mlxnan.core.weak import WeakKeys
from mlxnan.graph.functions import Function
from mlxnan.patch import overrides
from mlxnan.planning import apply
from mlxnan.planning.apply import ANY_MODEL


class Applier:
    """Follows all modules of the process. `refuse` is told of a plan that does not fit."""

    def __init__(self, plan: Plan, refuse: Callable[[str], NoReturn]) -> None:
        self._plan, self._refuse = plan, refuse
        self._modules: WeakKeys[Any, None] = WeakKeys()
        self._new: WeakKeys[Any, None] = WeakKeys()  # since the last match
        self._placed: set[Cast] = set()
        self._has_new_weights = self._has_refused = False
        self._followed: WeakKeys[type, None] = WeakKeys()
        self._marked: WeakKeys[Any, None] = WeakKeys()
        self._misfits: WeakKeys[Any, str] = WeakKeys()  # why the plan does not fit a module's model
        self._lock = threading.RLock()

    def install(self) -> None:
        """Begin to follow. MLX may still be in the middle of importing `mlx.nn`."""
        apply.replace_masks(self._plan)
        if not self._plan.casts and not self._plan.optimizer:
            return
        from mlx.nn.layers.base import Module

        overrides.wrap_method(Module, "__init__", self._noting_new)
        if not self._plan.casts:
            return
        overrides.wrap_method(Module, "update", self._noting_weights)
        # Transforms take the weights from these two, before any module is called.
        overrides.wrap_method(Module, "trainable_parameters", self._refreshing)
        overrides.wrap_method(Module, "state", lambda real: property(self._refreshing(real.fget)))

    @property
    def has_applied(self) -> bool:
        """Whether the program has had each of the plan's modules."""
        return len(self._placed) == len(self._plan.casts)

    def unused(self) -> Iterator[str]:
        """Yield a sentence for each part of the plan that the program gave no chance to apply."""
        if self._has_refused:
            return
        if missing := sorted({cast.name for cast in self._plan.casts - self._placed}):
            model = "model" if missing[0][0] == ANY_MODEL else f"model of class {missing[0][0]}"
            yield f'the plan was not applied: no {model} with a module "{path_of(missing[0])}" ran'
        for mask in sorted(self._plan.masks - apply.used_masks):
            yield (
                f"a mask of the plan was not applied: no {mask.function}() in {mask.file} "
                f"gave {mask.old:g} to {mask.op}"
            )

    def _noting_new(self, real: Function) -> Function:
        @functools.wraps(real)
        def init(module: Any, /, *args: Any, **kwargs: Any) -> None:
            real(module, *args, **kwargs)
            apply.widen_optimizers(self._plan)  # not earlier, when they may be half imported
            if self._plan.casts:
                self._modules[module] = self._new[module] = None
                self._follow(type(module))

        return init

    def _follow(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self._followed and not apply.is_ours(base):
                self._followed[base] = None
                for name in list(apply.own_methods(base)):
                    overrides.wrap_method(base, name, functools.partial(self._before_call, name))

    def _noting_weights(self, real: Function) -> Function:
        @functools.wraps(real)
        def update(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._has_new_weights = True
            return real(module, *args, **kwargs)

        return update

    def _refreshing(self, real: Function) -> Function:
        @functools.wraps(real)
        def weights(module: Any) -> Any:
            if self._new.entries:
                self._match()
            if self._has_new_weights:
                self._has_new_weights = False
                for part in self._marked.keys():  # noqa: SIM118
                    apply.widen_weights(part)
            return real(module)

        return weights

    def _before_call(self, name: str, real: Function) -> Function:
        @functools.wraps(real)
        def method(*args: Any, **kwargs: Any) -> Any:
            if not args or not (self._new.entries or self._misfits.entries):
                return real(*args, **kwargs)
            module = args[0]
            if self._new.entries and not self._is_for_one_call(module):
                self._match()
            if name == "__call__" and module in self._misfits:
                self._has_refused = True
                self._refuse(self._misfits[module])
            if module in self._marked:  # it may have been entered without its casts
                return apply.around(module, real, args[1:], kwargs)
            return real(*args, **kwargs)

        return method

    def _is_for_one_call(self, module: Any) -> bool:
        """Return whether a module may be as in `nn.GELU()(x)`, which must not cost a match."""
        if not self.has_applied or module not in self._new:
            return False
        new, models = self._new.keys(), self._plan.models()
        if ANY_MODEL in models:  # then no class tells a further model from such a module
            return len(new) == 1 and not apply.parts_naming(module, self._plan)
        return not any(type(other).__name__ in models for other in new)

    def _match(self) -> None:
        """Mark the modules of each live model that the plan is for."""
        with self._lock:
            self._misfits = WeakKeys()
            found = [
                (model, keys)
                for model in _outermost(self._modules.keys())
                if (keys := apply.parts_naming(model, self._plan))
            ]
            for model, keys in found:
                self._mark(model, keys)
            # A model may be unfinished, so what it lacks counts only if it is called.
            for model, keys in found:
                if misfit := apply.lacking(model, self._plan, keys, self._placed):
                    for module in model.modules():
                        self._misfits[module] = misfit
            self._new = WeakKeys()

    def _mark(self, model: Any, keys: list[str]) -> None:
        """Mark the modules of a model that the plan's parts for the classes `keys` name."""
        changes = apply.resolve(model, self._plan, keys)
        if changes:
            apply.mark(model, self._plan, changes)
        for path, module in model.named_modules():
            if path in changes:
                self._marked[module] = None
                self._placed.update(changes[path])


def _outermost(modules: list[Any]) -> list[Any]:
    """Return the modules that are no part of another module."""
    held: set[int] = set()
    for module in modules:  # a model comes before its parts, as a rule
        if id(module) not in held:
            held.update(id(part) for part in module.modules() if part is not module)
    return [module for module in modules if id(module) not in held]

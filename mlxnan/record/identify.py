"""Finds out how a transformed function was made, without running the program's Python.

`loss_and_grad = nn.value_and_grad(...)` usually runs long before anything is patched, and MLX
shows neither which transform a function is nor its `argnums`.
"""

import inspect
import linecache
import re
from dataclasses import dataclass
from typing import Any

from mlxnan import compat
from mlxnan.containment import suppressed
from mlxnan.core import interrupts
from mlxnan.core.weak import WeakKeys
from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Options

_ROLES = ("vjp", "jvp", "vmap")
_noted_roles: WeakKeys[Any, str] = WeakKeys()


@dataclass(frozen=True)
class Recipe:
    """How a transformed function was made: `mx.<op>(function, **options)`."""

    op: str
    function: Function
    options: Options
    state: tuple[Any, Any] = None, None  # what a compiled function captures: inputs and outputs


class _Stopped(Exception):
    pass


class _Tripwire(tuple[Any, ...]):
    """A last argument that stops a call when MLX reads it, before the function runs."""

    def __new__(cls) -> "_Tripwire":
        return super().__new__(cls, [{_KeyForOneDict(): None}])

    def __iter__(self) -> Any:
        raise _Stopped("read")


class _KeyForOneDict:
    """`checkpoint` copies its arguments without iterating, and so hashes their keys again."""

    is_used = False

    def __hash__(self) -> int:
        if self.is_used:
            raise _Stopped("rebuilt")
        self.is_used = True
        return 0


def recipe(transformed: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recipe | None:
    """Return how `transformed` was made, as far as it matters for this call, or None if unclear."""
    *settings, function = compat.held_by(transformed)
    if settings:
        first, second = settings
        # Past our stand-in, whose frames would each have to be told from a signal handler's.
        call = inspect.unwrap(type(transformed).__call__)
        try:
            # `compile` refuses such an argument, and `vmap` takes no keywords at all.
            call(transformed, mlxnan_tripwire=object())
        except TypeError:
            return Recipe("vmap", function, {"in_axes": first, "out_axes": second})
        except ValueError as error:
            interrupts.pass_on(error)
            return Recipe("compile", function, {}, (first, second))
        return None
    answer = _refusal(transformed, [], {})
    if answer == "rebuilt":
        return Recipe("checkpoint", function, {})
    tag = re.match(r"\[(grad|value_and_grad)\]", answer)
    options = _differentiated(transformed, len(args), list(kwargs)) if tag else None
    return Recipe(tag[1], function, options) if tag and options else None


def _refusal(transformed: Any, args: list[Any], kwargs: dict[str, Any]) -> str:
    try:
        transformed(*args, **kwargs, mlxnan_tripwire=_Tripwire())
    except _Stopped as error:
        return str(error)
    except (ValueError, TypeError) as error:
        interrupts.pass_on(error)
        return str(error)
    return ""


def _differentiated(transformed: Any, count: int, keywords: list[str]) -> Options | None:
    """Find the differentiated arguments: they may hold only arrays, so they refuse a None."""

    def refuses_none(at: int | str | None) -> bool:
        args: list[Any] = [None if i == at else [] for i in range(count)]
        kwargs: dict[str, Any] = {key: None if key == at else [] for key in keywords}
        return _refusal(transformed, args, kwargs) != "read"

    if refuses_none(None):  # the call itself is wrong, and MLX should say so
        return None
    argnums = [i for i in range(count) if refuses_none(i)]
    return {"argnums": argnums, "argnames": {key for key in keywords if refuses_none(key)}}


def note_rule(rule: Any, role: str) -> None:
    """Remember the role that a function was registered for."""
    with suppressed(TypeError):  # not every callable takes a weak reference
        _noted_roles[rule] = role


def custom_rules(custom: Any) -> dict[str, Function] | None:
    """Return a custom function's body and rules by role, or None if a role is unclear."""
    function, *rules = compat.held_by(custom)
    roles = _ROLES if len(rules) == len(_ROLES) else [_role(rule) for rule in rules]
    if None in roles or len(set(roles)) != len(roles):
        return None
    return {"call": function} | {str(role): rule for role, rule in zip(roles, rules, strict=True)}


def _role(rule: Any) -> str | None:
    """Work out a rule's role. MLX lists the rules that are set, but not which they are."""
    if rule in _noted_roles:
        return _noted_roles[rule]
    with suppressed(TypeError, ValueError) as binding:
        inspect.signature(rule).bind(None, None)
    if isinstance(binding.error, TypeError):
        return "vjp"  # the other two take two arguments
    code = getattr(rule, "__code__", None)
    first_line = linecache.getline(code.co_filename, code.co_firstlineno) if code else ""
    decorator = re.fullmatch(r"\s*@[\w.]+\.(vjp|jvp|vmap)\s*(#.*)?\s*", first_line)
    return decorator[1] if decorator else None

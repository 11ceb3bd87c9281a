"""Proposes other settings for a module: its mode, epsilon, scale, flags, padding and mask."""

import difflib
import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

from mlxnan.porting.calls import Call
from mlxnan.porting.trials import Trial
from mlxnan.report.sections.comparison import Cause

_EPSILONS = 1e-12, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3
_MOST_VALUES = 12
_OF_THE_WEIGHT = ("bits", "group_size", "mode")


def mode(call: Call, other: Call) -> Iterator[Trial]:
    """Yield a trial of the reference's mode, if a module has the other."""
    training = bool(other.module.training)
    if call.module.training != training:
        cause = Cause("mode", port=str(not training), reference=str(training))
        yield Trial.of(call, cause, functools.partial(call.module.train, training))


def mask(call: Call) -> Iterator[Trial]:
    """Yield a trial of a causal mask for a call that has none, or of none for one that has."""
    signature = inspect.signature(call.module.__call__)
    for name in (name for name in signature.parameters if name.endswith("mask")):
        bound = signature.bind(*call.arguments[0], **call.arguments[1])
        has_none = bound.arguments.get(name) is None
        bound.arguments[name] = "causal" if has_none else None
        cause = Cause("no-mask" if has_none else "mask", name)
        yield Trial.of(call, cause, None, (bound.args, bound.kwargs))


def settings(call: Call, others: Sequence[Call]) -> Iterator[Trial]:
    """Yield trials of one attribute each. `others` are the reference's calls around it."""
    theirs: dict[str, Any] = {}
    for other in reversed(others):
        for name in ("config", "args"):
            theirs |= _attributes(getattr(other.module, name, None))
        theirs |= _attributes(other.module)
    for name, value in _attributes(call.module, nested=False).items():
        if name not in _OF_THE_WEIGHT:
            for new in list(dict.fromkeys(_candidates(name, value, theirs)))[:_MOST_VALUES]:
                if new != value:
                    cause = Cause("setting", name, _shown(value), _shown(new))
                    edit = functools.partial(setattr, call.module, name, new)
                    yield Trial.of(call, cause, edit)


def _attributes(owner: Any, nested: bool = True) -> dict[str, Any]:
    """Return the public numbers, flags and tuples of integers. MLX keeps tuples among the items."""
    items = getattr(owner, "__dict__", {}) | (dict(owner) if isinstance(owner, dict) else {})
    found: dict[str, Any] = {}
    for name, value in items.items():
        if nested and type(value) is dict and not str(name).startswith("_"):
            found |= _attributes(value, nested=False)
        is_sizes = isinstance(value, tuple) and all(type(each) is int for each in value)
        if (isinstance(value, int | float) or is_sizes) and not str(name).startswith("_"):
            found[str(name)] = value
    return found


def _candidates(name: str, value: Any, theirs: dict[str, Any]) -> Iterator[Any]:
    if isinstance(value, bool):
        yield not value
        return
    is_real = isinstance(value, float) or name in ("base", "theta", "scale")
    if name in theirs:
        same = theirs[name]
        yield same[0] if isinstance(same, tuple) and len(same) == 1 and type(value) is int else same
    if not is_real:  # another integer is likely a size, and could make an op read out of range
        return
    if "eps" in name:
        yield from (each for key, each in theirs.items() if "eps" in key)
        yield from _EPSILONS
        return

    def likeness(key: str) -> float:
        return difflib.SequenceMatcher(None, name, key.replace("theta", "base")).ratio()

    reals = [key for key, x in theirs.items() if (type(x) is float and x) or "theta" in key]
    yield from (theirs[key] for key in sorted(reals, key=likeness, reverse=True)[:4])
    if "scal" in name and value > 0:
        yield from (1.0, math.sqrt(value), value**2, 1 / value)
        yield from (
            x**-0.5 for key, x in theirs.items() if "dim" in key and type(x) is int and x > 0
        )


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)

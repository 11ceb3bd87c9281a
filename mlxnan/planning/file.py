"""Reads and writes the plan file, which people edit by hand. It imports no MLX."""

import json
import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mlxnan.core.precision_plan import (
    HALF_DTYPES,
    KINDS,
    MASK_OPS,
    Cast,
    MaskChange,
    Plan,
    name_of,
    path_of,
)

FORMAT = 1
_FIELDS = ("format", "dtype", "models", "masks", "optimizer_float32")
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


class PlanError(ValueError):
    """A plan cannot be read, or does not fit the model."""


def as_text(plan: Plan) -> str:
    """Return the text of a plan's file."""
    models: dict[str, dict[str, list[str]]] = {model: {} for model in plan.models()}
    for kind in KINDS:
        for name in plan.names(kind):
            models[name[0]].setdefault(kind, []).append(path_of(name))
    masks = [
        mask._asdict() | {"old": mask.old if math.isfinite(mask.old) else str(mask.old)}
        for mask in sorted(plan.masks)
    ]
    values = FORMAT, plan.dtype, models, masks, plan.optimizer
    return json.dumps(dict(zip(_FIELDS, values, strict=True)), indent=2, allow_nan=False)


def read(path: str | os.PathLike[str]) -> Plan:
    """Return the plan in a file. Raises `PlanError` with the cause if there is none."""
    try:
        return _plan(json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats))
    except OSError as error:
        reason = error.strerror or str(error)
    except json.JSONDecodeError as error:
        reason = f"it is not JSON at line {error.lineno}, column {error.colno}: {error.msg}"
        reason += ". JSON allows no comment, and no comma after a last item"
    except UnicodeDecodeError:
        reason = "it is not text in UTF-8"
    except (PlanError, RecursionError, OverflowError) as error:
        reason = str(error)
    raise PlanError(f"cannot read the plan {os.fspath(path)}: {reason}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated field, of which JSON would keep only the last."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise PlanError(f'the field "{key}" is given twice')
        found[key] = value
    return found


def _plan(data: Any) -> Plan:
    version = _a(dict, data, "the file").get("format")
    if isinstance(version, bool) or not isinstance(version, int | float) or version < FORMAT:
        raise PlanError(f'it needs "format": {FORMAT}, not {_shown(version)}')
    if version != FORMAT:
        raise PlanError(f"its format {version} is newer than {FORMAT}: upgrade mlxnan")
    _only(_FIELDS, data, "the file")
    casts = set()
    for model, lists in _a(dict, data.get("models", {}), '"models"').items():
        for kind, paths in _only(KINDS, lists, f'the model "{model}"').items():
            for path in _a(list, paths, f'"{kind}"'):
                casts.add(Cast(kind, name_of(model, _a(str, path, f'each name in "{kind}"'))))
    return Plan(
        _one_of(HALF_DTYPES, data.get("dtype", "float16"), '"dtype"'),
        frozenset(casts),
        frozenset(map(_mask, _a(list, data.get("masks", []), '"masks"'))),
        _a(bool, data.get("optimizer_float32", False), '"optimizer_float32"'),
    )


def _mask(data: Any) -> MaskChange:
    _only(MaskChange._fields, data, "a mask")
    if missing := [field for field in MaskChange._fields if field not in data]:
        raise PlanError(f'a mask lacks the field "{missing[0]}"')
    file, function = (_a(str, data[field], f'"{field}"') for field in ("file", "function"))
    op, old, new = _one_of(MASK_OPS, data["op"], '"op"'), data["old"], data["new"]
    if old not in ("-inf", "inf") and (type(old) not in (int, float) or math.isnan(old)):
        raise PlanError(f'"old" must be a number or "-inf", not {_shown(old)}')
    if type(new) not in (int, float) or not math.isfinite(new):
        raise PlanError(f'"new" must be a finite number, not {_shown(new)}')
    return MaskChange(os.path.basename(file), function, op, float(old), float(new))


def _a(kind: type, value: Any, what: str) -> Any:
    if not isinstance(value, kind):
        raise PlanError(f"{what} must be {_JSON_NAMES[kind]}, not {_shown(value)}")
    return value


def _one_of(choices: Collection[str], value: Any, what: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise PlanError(f"{what} must be one of {', '.join(choices)}, not {_shown(value)}")
    return value


def _only(fields: Collection[str], value: Any, what: str) -> Any:
    for key in _a(dict, value, what):
        _one_of(fields, key, f"a field of {what}")
    return value


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:37]}..."

"""Reads the divergence out of a capture's report, and trusts nothing in it."""

from typing import Any, get_args

from mlxnan.captures.values import count, counts, finite, one_of, optional, typed
from mlxnan.report.model import Fix, Verdict
from mlxnan.report.sections.divergence import Cause, Divergence, Outlier, StepFigures


def decode_divergence(report: Any) -> tuple[Divergence | None, tuple[Fix, ...]]:
    """Return a report's divergence, and the changes that were tried on it."""
    if (entry := typed(report, dict).get("divergence")) is None:
        return None, ()
    steps = tuple(
        StepFigures(
            _whole(s["step"]), *(_figure(s[k]) for k in ("loss", "gradient_norm", "learning_rate"))
        )
        for s in typed(entry["steps"], list)
    )
    replayed = entry["replayed"]
    section = Divergence(
        one_of(entry["cause"], *get_args(Cause)),
        _whole(entry["since"]),
        _figure(entry["usual_loss"]),
        steps,
        optional(entry["parameter"], str),
        None if entry["outlier"] is None else _outlier(entry["outlier"]),
        None if replayed is None else _ends(*typed(replayed, list)),
        _whole(entry["kept_bytes"]),
    )
    return section, tuple(map(_fix, typed(report["fixes"], list)))


def _outlier(entry: Any) -> Outlier:
    where = typed(entry["name"], str), counts(entry["index"])
    values = finite(entry["value"]), finite(entry["usual"])
    return Outlier(*where, *values, _whole(entry["rows"]), _whole(entry["size"]))


def _fix(entry: Any) -> Fix:
    verdict = one_of(entry["verdict"], *get_args(Verdict))
    return Fix(typed(entry["change"], str), verdict, value=_figure(entry["value"]))


def _ends(first: Any, last: Any) -> tuple[int, int]:
    return _whole(first), _whole(last)


def _whole(number: Any) -> int:
    return count(number, 1 << 64)


def _figure(number: Any) -> float | None:
    return None if number is None else finite(number)

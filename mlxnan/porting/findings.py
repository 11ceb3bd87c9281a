"""Makes the report of a comparison from its checks."""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from mlxnan.core.source import Frame, Place
from mlxnan.porting import values
from mlxnan.porting.calls import Call, Trace
from mlxnan.porting.causes import Explainer, Explanation
from mlxnan.porting.forcing import Check
from mlxnan.report.report import Report
from mlxnan.report.sections.comparison import Comparison, Edge, LayerError, Mistake
from mlxnan.report.words import number


def error_of(call: Call, other: Call) -> float | None:
    """Return the error of a call's main output, if the reference's call has one like it."""
    match = values.match(call.outputs[0], other.outputs) if call.outputs else None
    return None if match is None else match.error


def report(
    explainer: Explainer,
    failing: Sequence[Check],
    harmless: Sequence[Check],
    free: Trace,
    expected: Trace,
) -> Report:
    """Explain each failing call, and return the report."""
    forcer, run = explainer.forcer, explainer.run
    by_module: dict[str, list[Check]] = defaultdict(list)
    for check in failing:  # a module that is called again is explained by its first bad call
        if not by_module[check.owner.path] or by_module[check.owner.path][0].owner is check.owner:
            by_module[check.owner.path].append(check)
    blamed: dict[str, tuple[Check, Explanation]] = {}
    for checks in by_module.values():
        explanation = explainer.explain(checks)
        blamed.setdefault(explanation.call.path, (checks[0], explanation))
    explained = list(blamed.values())
    mistakes = tuple(_mistake(explainer, *each) for each in explained)
    paired = {call.path for call in run.trace.calls if (*call.key, "output", 0) in run.checks}
    taken = {call.path for call in forcer.pairs.values()}
    models = forcer.port, explainer.weights.reference
    weights = [
        x
        for model in models
        for each in model.modules.values()
        for x in model.weights(each).values()
    ]
    section = Comparison(
        model=type(forcer.port.root).__name__,
        reference=type(expected.root.module).__name__,
        dtype=explainer.tolerances.dtype,
        bits=min((weight.bits for weight in weights if weight.bits), default=None),
        error=_finite(error_of(free.root, expected.root)),
        mistakes=mistakes,
        layers=tuple(_layers(explainer, failing, harmless, free)),
        equivalent=tuple(dict.fromkeys(x.call.path for x in run.checks.values() if x in harmless)),
        unpaired=tuple(dict.fromkeys(x.path for x in run.trace.calls if x.path not in paired)),
        unpaired_in_reference=tuple(
            dict.fromkeys(x.path for x in expected.calls if x.path not in taken)
        ),
    )
    origin = _place(*explained[0]) if explained else None
    found = Report(bool(mistakes), section.headline(), origin=origin, why=section.why())
    return found.with_section(section)


def _finite(error: float | None) -> float | None:
    return error if error is not None and math.isfinite(error) else None


def _mistake(explainer: Explainer, check: Check, explanation: Explanation) -> Mistake:
    call, owner = explanation.call, check.owner
    other = explainer.forcer.pairs.get(call.key)
    index, got, expected = _worst(check)
    previous = check.previous
    has_start = (
        previous is not None and previous.call is not owner and owner in previous.call.lineage()
    )
    unchecked = explainer.unchecked(call) if explanation.mended is None else []
    return Mistake(
        module=call.path,
        reference=None if other is None else other.path,
        error=_finite(check.error),
        tolerance=explainer.tolerances(check),
        causes=tuple(explanation.causes),
        mended=explanation.mended,
        seen=Edge(check.call.path, check.side),
        after=Edge(previous.call.path, previous.side) if previous and has_start else None,
        own_lines=bool(call.children) and explanation.mended is None,
        unchecked=tuple(dict.fromkeys(x.path for x in unchecked if x.parent is call)),
        index=index,
        value=got,
        expected=expected,
        frame=_place(check, explanation).frame,
    )


def _worst(check: Check) -> tuple[tuple[int, ...], str, str]:
    """Return the index at which the two differ most, and both values there."""
    got, expected = check.got.data, check.expected
    if not check.fits:
        return (), "", ""
    gaps = _gaps(check)
    index = tuple(map(int, np.unravel_index(np.argmax(gaps), gaps.shape)))
    return index, number(got[index].item()), number(expected[index].item())


def _gaps(check: Check) -> np.ndarray:
    got, expected = check.got.data, check.expected
    with np.errstate(all="ignore"):
        gaps = np.abs(got.astype(np.result_type(got, np.float32)) - expected)
    same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    if check.got.padding is not None:
        same |= check.got.padding
    return np.where(same, 0, np.nan_to_num(gaps, nan=np.inf))


def _place(check: Check, explanation: Explanation) -> Place:
    call = explanation.call
    if call is check.owner and check.call is not call and explanation.mended is None:
        stack = check.call.stack  # the line that passes the wrong value on
    else:
        stack = (*call.stack, *(x for x in _definition(call) if not (x.in_mlx and call.stack)))
    index, value, _ = _worst(check)
    count = check.got.data.size
    if check.fits:
        gaps = _gaps(check)
        count = int(np.count_nonzero(gaps >= min(gaps.max() / 100, np.finfo(np.float32).max)))
    return Place(
        op=type(call.module).__name__,
        kind="wrong",
        phase="forward",
        module=call.path or None,
        input=None,
        stack=stack,
        dtype=check.got.dtype,
        shape=check.got.data.shape,
        count=count,
        index=index,
        value=value,
    )


def _definition(call: Call) -> Iterator[Frame]:
    function = inspect.unwrap(type(call.module).__call__)
    if (code := getattr(function, "__code__", None)) is not None:
        in_mlx = function.__module__.partition(".")[0] == "mlx"
        yield Frame(
            code.co_filename,
            code.co_firstlineno,
            code.co_name,
            function.__qualname__,
            in_mlx=in_mlx,
        )


def _layers(
    explainer: Explainer, failing: Sequence[Check], harmless: Sequence[Check], free: Trace
) -> Iterator[LayerError]:
    """Yield each paired module's worst check, in the order in which the modules first returned."""
    checks, pairs, limits = (
        explainer.run.checks.values(),
        explainer.forcer.pairs,
        explainer.tolerances,
    )
    wrong, left_out = set(failing), set(harmless)
    owned = defaultdict(list)
    for check in checks:
        if check not in left_out:
            owned[check.owner.path].append(check)
    totals: dict[str, float | None] = {}
    for call in free.calls:
        if call.key in pairs:  # of its last call
            totals[call.path] = _finite(error_of(call, pairs[call.key]))
    returned = {x.call.path: x for x in checks if x.side == "output" and not x.slot}
    for path, last in returned.items():
        if owned[path]:
            worst = max(owned[path], key=lambda check: (check in wrong, check.error, limits(check)))
            total = None if last in left_out else totals.get(path)
            other = pairs[last.call.key].path
            yield LayerError(
                path, other, _finite(worst.error), total, limits(worst), worst in wrong
            )

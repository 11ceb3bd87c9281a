"""Tells a mistake from a port that only divides the work between its modules in another way.

A scale may move across a module's edge, or a batch norm be folded into a convolution. The value at
that edge differs, and putting the reference's there makes a later check fail too. Left alone, the
port passes the later check. Or what follows erases the difference, as a ReLU does that the
reference applies inside a module and the port after it.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from mlxnan.porting.forcing import Check, Forcer, Run
from mlxnan.porting.tolerances import Tolerances, least_tolerance
from mlxnan.porting.values import error
from mlxnan.report.words import in_any_layer

_TRIES = 2  # for a pair of places that repeats in every layer
_MAGNIFICATION = 64
_NO_EFFECT = 1e-5  # of a difference, left in the output


def harmless(
    forcer: Forcer, run: Run, failing: Sequence[Check], tolerances: Tolerances, output: float | None
) -> list[Check]:
    """Return the failing checks whose differences cancel, or are erased.

    `output` is the error of the model when it runs by itself.
    """
    cleared: list[Check] = []
    later: list[Check] = []
    in_vain: Counter[tuple[str, ...]] = Counter()
    proven: set[tuple[str, ...]] = set()
    # From the last, so that an earlier mistake is not cleared along with them.
    for check in reversed(failing):
        kind = tuple(f"{in_any_layer(x.call.path)} {x.side}" for x in (check, *later[:1]))
        found = []
        if kind in proven or in_vain[kind] < _TRIES:
            found = _cancelling(forcer, run, check, later, tolerances) if later else []
            if not found and _is_erased(forcer, run, check, check.got.data, tolerances):
                found = [check]
            in_vain[kind] += 1
        if found:
            proven.add(kind)
        cleared += found
        later = [each for each in (check, *later) if each not in found]
    if output is not None and output <= least_tolerance("float32"):  # by ways that span the model
        inner = (check for check in later if check.call.parent is not None)
        cleared += [check for check in inner if output <= _NO_EFFECT * min(check.error, 1)]
    return cleared


def _cancelling(
    forcer: Forcer, run: Run, first: Check, later: list[Check], tolerances: Tolerances
) -> list[Check]:
    """Return the failing checks from `first` to the last that passes if they are left alone."""
    room = 0.0  # what rounding adds up to since `first`
    healed = -1

    def choose(check: Check) -> np.ndarray | None:
        nonlocal room, healed
        if not room and check.key != first.key:
            return check.expected
        room = max(room, 2 * tolerances(check), np.finfo(float).tiny)
        before = run.checks.get(check.key)
        if before in later and check.error <= min(room, before.error / 2):
            healed = later.index(before)
        return check.expected if check.error <= tolerances(check) else None

    scope = (first.call.parent or first.call).common_caller(later[0].place)
    left = forcer.run(scope, choose=choose).checks.get(later[0].key)
    if healed < 0 and left is not None and left.fits:  # both ways at once
        healed = 0 if _is_erased(forcer, run, later[0], left.got.data, tolerances) else -1
    return [first, *later[: healed + 1]] if healed >= 0 else []


def _is_erased(
    forcer: Forcer, run: Run, check: Check, data: np.ndarray, tolerances: Tolerances
) -> bool:
    """Return whether nothing changes if a check's difference from `data` is made much larger.

    Its own size would not do, since a residual may hide a whole branch in its rounding.
    """
    around = check.call.lineage()[1:]
    scope = next((x for x in around if (*x.key, "output", 0) in run.checks), None)
    if scope is None or not check.fits or not np.isfinite(check.error):
        return False
    expected = check.expected
    if check.got.is_float and data.ndim:
        size = np.abs(expected)
        usual = np.maximum(size, size.mean(-1, keepdims=True))
        is_large = np.abs(data - expected) > tolerances(check) * usual
        data = np.where(is_large, expected + _MAGNIFICATION * (data - expected), data)
    trial = forcer.run(scope, choose=lambda x: data if x.key == check.key else x.expected)
    pairs = [(now, run.checks.get(key)) for key, now in trial.checks.items()]
    # A further array that differs already may be this one, passed on. It has its own turn.
    pairs = [(now, x) for now, x in pairs if not now.slot or (x and x.error <= tolerances(x))]
    return trial.trace.error is None and all(
        before is not None
        and before.got.data.shape == now.got.data.shape
        and error(now.got.data, before.got.data) <= tolerances.least(now)
        for now, before in pairs
    )

"""Tells a mistake from a port that only divides the work between its modules in another way.

A scale may move across a module's edge, or a batch norm be folded into a convolution. The value at
that edge differs, and putting the reference's there makes a later check fail too. Left alone, the
port passes the later check. No mistake behaves so.
"""

from collections import Counter
from collections.abc import Sequence

from mlxnan.porting.forcing import Check, Forcer, Run
from mlxnan.porting.tolerances import Tolerances
from mlxnan.report.sections.comparison import in_any_layer

_TRIES = 2  # for a pair of places that repeats in every layer


def harmless(
    forcer: Forcer, run: Run, failing: Sequence[Check], tolerances: Tolerances
) -> list[Check]:
    """Return the failing checks whose differences cancel, or are in an array that is not used."""
    cleared: list[Check] = []
    later: list[Check] = []
    in_vain: Counter[tuple[str, ...]] = Counter()
    # From the last, so that an earlier mistake is not cleared along with them.
    for check in reversed(failing):
        kind = tuple(f"{in_any_layer(x.call.path)} {x.side}" for x in (check, *later[:1]))
        found = []
        if in_vain[kind] < _TRIES:
            found = _cancelling(forcer, run, check, later, tolerances) if later else []
            if not found and check.slot and _is_unused(forcer, run, check, tolerances):
                found = [check]
            in_vain[kind] += -len(failing) if found else 1
        cleared += found
        later = [each for each in (check, *later) if each not in found]
    return cleared


def _cancelling(
    forcer: Forcer, run: Run, first: Check, later: list[Check], tolerances: Tolerances
) -> list[Check]:
    scope = (first.call.parent or first.call).common_caller(later[0].place)
    errors = _left_alone(run, first, forcer.run(scope, free_from=first.key), tolerances)
    healed = [
        i
        for i, check in enumerate(later)
        if check in errors and errors[check][0] <= min(errors[check][1], check.error / 3)
    ]
    return [first, *later[: healed[-1] + 1]] if healed else []


def _is_unused(forcer: Forcer, run: Run, check: Check, tolerances: Tolerances) -> bool:
    if check.call.parent is None:
        return False
    trial = forcer.run(check.call.parent, free_from=check.key)
    errors = _left_alone(run, check, trial, tolerances)
    main = [(each, *pair) for each, pair in errors.items() if not each.slot]
    return bool(main) and all(error <= room + each.error for each, error, room in main)


def _left_alone(
    run: Run, first: Check, trial: Run, tolerances: Tolerances
) -> dict[Check, tuple[float, float]]:
    """Return the error of each check after `first` in a trial, and what rounding adds up to."""
    keys = list(trial.checks)
    found, room = {}, 0.0
    for key in keys[keys.index(first.key) :] if first.key in keys else ():
        if (check := run.checks.get(key)) is not None:
            room = max(room, 2 * tolerances(check))
            found[check] = trial.checks[key].error, room
    found.pop(first, None)
    return found

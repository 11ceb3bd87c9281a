"""Says why a module differs, by finding the change with which it agrees."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mlxnan.containment import contained
from mlxnan.core.budget import Budget
from mlxnan.porting import relations, setting_causes
from mlxnan.porting.calls import Call
from mlxnan.porting.forcing import Check, Forcer, Run
from mlxnan.porting.tolerances import Tolerances, in_float32
from mlxnan.porting.trials import Trial
from mlxnan.porting.weight_causes import WeightCauses
from mlxnan.report.sections.comparison import Cause
from mlxnan.report.words import in_any_layer

_TRIES = 3  # of the settings of a module that repeats in every layer


@dataclass(frozen=True)
class Explanation:
    """The module to blame, and why."""

    call: Call
    causes: Sequence[Cause] = ()
    mended: float | None = None  # the error with the change, if a run showed the cause


@dataclass
class Explainer:
    """Finds causes, within one budget for all."""

    forcer: Forcer
    run: Run
    tolerances: Tolerances
    weights: WeightCauses
    budget: Budget
    _in_vain: Counter[str] = field(default_factory=Counter)
    _mended: list[Call] = field(default_factory=list)
    _last: dict[str, list[Cause]] = field(default_factory=dict)

    def explain(self, failing: Sequence[Check]) -> Explanation:
        """Explain the failing checks of one call."""
        owner = failing[0].owner
        with contained("finding the cause of a difference"):
            return self._explain(owner, failing)
        return Explanation(owner)

    def unchecked(self, owner: Call) -> list[Call]:
        """Return the calls below one that no check tells from its own lines."""
        found = []
        for child in owner.children:
            check = self.run.checks.get((*child.key, "output", 0))
            if check is None or check.owner is not child:
                found += [child, *self.unchecked(child)]
        return found

    def _explain(self, owner: Call, failing: Sequence[Check]) -> Explanation:
        # Inner modules first: `eval()` on the owner would also mend a dropout inside it.
        suspects = list({call.path: call for call in (*self.unchecked(owner), owner)}.values())
        for trial in self._likely(suspects):
            if (error := self._try(trial, failing)) is not None:
                self._mended.append(trial.call)
                return Explanation(trial.call, trial.causes(), error)
        # A tied embedding is used again in the lines of a module around it.
        for call in [x for x in self._mended if owner in x.lineage()][:_TRIES]:
            for trial in self._likely([call]):
                if (error := self._try(trial, failing)) is not None:
                    return Explanation(call, trial.causes(), error)
        first = failing[0]
        wide = math.inf if self.tolerances.dtype == "float32" else in_float32(self.forcer, first)
        if wide < min(self.tolerances(first), first.error / 2):
            return Explanation(owner, [Cause("narrow", port=self.tolerances.dtype)], wide)
        kind = in_any_layer(owner.path)
        if self._in_vain[kind] < _TRIES:
            trials = list(self._others(owner, suspects))
            known = [trial for trial in trials if trial.causes() == self._last.get(kind)]
            for group in known, trials:
                cures = [(e, x) for x in group if (e := self._try(x, failing)) is not None]
                if cures:
                    error, trial = min(cures, key=lambda cure: cure[0])
                    self._last[kind] = trial.causes()
                    return Explanation(trial.call, trial.causes(), error)
            self._in_vain[kind] += 1
        cause = relations.of_values(first, self.run, self.tolerances(first))
        return Explanation(owner, [cause] if cause else [])

    def _likely(self, suspects: list[Call]) -> Iterator[Trial]:
        """Yield the trials that give a module what the reference has. The first cure is taken."""
        for call in suspects:
            if call.drew or not call.children:
                yield from setting_causes.mode(call, self._around(call)[0])
            for path in self._counterparts(call):
                yield from self.weights.from_reference(call, path)

    def _counterparts(self, call: Call) -> list[str]:
        """Return the reference's modules that may hold a module's weights."""
        other = self.forcer.pairs.get(call.key)
        if other is None:  # one of them may call it in a loop, or only read its weight
            return [call.path] if call.path in self.weights.reference.modules else []
        # The reference may wrap a table of positions in a module, and the port not.
        paired = set(self.forcer.pairs.values())
        wrapped = [x.path for x in other.children if x not in paired] if call.children else []
        return [other.path, *wrapped]

    def _others(self, owner: Call, suspects: list[Call]) -> Iterator[Trial]:
        """Yield the guesses. Several may come near, so the best is taken."""
        yield from setting_causes.mask(owner)
        for call in reversed(suspects):
            yield from setting_causes.settings(call, self._around(call))
            yield from self.weights.from_itself(call)

    def _around(self, call: Call) -> list[Call]:
        """Return a call's pair, or else the reference's calls that do its work, nearest first."""
        pairs = self.forcer.pairs
        found: list[Call] = []
        for each in call.lineage():
            if each.key in pairs:
                return [*found, pairs[each.key]]
            found += [x for y in each.children if y.key in pairs and (x := pairs[y.key].parent)]
        return found

    def _try(self, trial: Trial, failing: Sequence[Check]) -> float | None:
        """Return the largest error that is left with a change, if the call then agrees."""
        if not self.budget.left:
            return None
        run = self.forcer.run(failing[0].owner, trial.edit, arguments=trial.arguments)
        errors = [run.checks[x.key].error if x.key in run.checks else math.inf for x in failing]
        for check, error in zip(failing, errors, strict=True):
            # A quantized weight that was wrong says little of the rounding of the right one.
            room = max(self.tolerances(check), self.weights.rounding(trial.call))
            if not error <= min(room, check.error / 2) or math.isinf(error):
                return None
        return max(errors)

"""Follows arrays that one line updates again and again, such as weights and running totals.

An update that rounds away is rounded correctly, and only its repetition does harm. So each line
has a ledger of what was lost, over all evaluations that were checked.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from mlxnan.checks import compare
from mlxnan.core.source import Place
from mlxnan.graph import trees
from mlxnan.graph.nodes import Var
from mlxnan.graph.walk import Visit
from mlxnan.replay import limits
from mlxnan.replay.edits import source_key
from mlxnan.report.sections.verify import Cause, Difference, Wrong
from mlxnan.verify.chains import Chains, Link, Mix, Update
from mlxnan.verify.finding import OpError, difference, place_of
from mlxnan.verify.flow import Flow
from mlxnan.verify.rounding import step_of
from mlxnan.verify.runs import OpRun, op_runs, run_op, with_wide_floats

# Shares of the updates that are lost, by their size.
_NOTHING_LEARNED = 0.8  # over the whole run
_LEARNING = 0.5  # in one check. What is lost after that may be convergence.
_STALLED = 0.9
_LAGGING = 0.5  # over the whole run, for a slow average that is far from its target
_PATIENCE = 256  # steps before a run is stopped for it
_GROWING = 1.6  # since half as many steps. In a warm-up they double.
_UNEVEN = 0.1  # the share of its rate by which the factors of an average may miss a sum of 1
_SHORTEST_CHAIN = 8  # updates in one evaluation, for a replay to show what their loss does


class _Sums(NamedTuple):
    """One update, added up over its elements."""

    wanted: float  # the size of the exact change
    lost: float  # of that, where the array stays as it was
    error: float  # of the new values, with its sign
    size: float  # of the new values
    lag: float  # the distance from its target of an average whose rate is under a step, or else 0


@dataclass
class _Ledger:
    steps: int = 0
    wanted: float = 0.0
    lost: float = 0.0
    has_learned: bool = False
    sizes: list[tuple[int, float]] = field(default_factory=list)  # of an update, by step
    drift: float | None = None  # what a total has missed since it stalled
    example: tuple[Place, Difference] | None = None
    matters: bool = False  # the lost updates are gradients, or add up to a step of the dtype
    lags: bool = False  # in the last check, by more than the tolerance

    def finding(self, is_stall: bool) -> tuple[Place, Wrong] | None:
        if self.example is None:
            return None
        place, found = self.example
        cause: Cause = "stall" if is_stall else "lost-update"
        share = self.lost / self.wanted
        return place, Wrong(cause, "float32", found, lost=share, steps=self.steps)

    @property
    def learns_nothing(self) -> bool:
        # An average's updates grow as it falls behind, so that is no sign of a warm-up.
        if self.lags and self.lost > _LAGGING * self.wanted:
            return True
        earlier = [size for step, size in self.sizes if 2 * step <= self.steps]
        is_level = bool(earlier) and self.sizes[-1][1] <= _GROWING * max(earlier)
        is_lost = self.lost > _NOTHING_LEARNED * self.wanted and not self.has_learned
        return is_lost and is_level and self.matters


class Updates:
    """The ledgers of a run."""

    def __init__(self) -> None:
        self._ledgers: dict[Hashable, _Ledger] = defaultdict(_Ledger)
        self._made: dict[Hashable, set[Var]] = {}  # by each line, when it was last checked
        self._loops: set[Hashable] = set()  # the lines that were seen to read what they made

    def check(self, flow: Flow, evaluations: int) -> Iterator[OpError | tuple[Place, Wrong]]:
        """Yield findings, and errors that need a replay. The graph stands for `evaluations`."""
        chains = Chains(flow)
        lines = self._repeated(chains)
        lines = {line: each for line, each in lines.items() if not chains.is_compensated(each[0])}
        firsts = self._firsts(chains, lines)
        sums = _measured(chains, [u for each in (*lines.values(), *firsts.values()) for u in each])
        for line, updates in firsts.items():  # one step can be all that a fit needs
            self._ledgers[line].has_learned = _is_applied(
                {u: sums[u] for u in updates if u in sums}
            )
        for line, updates in lines.items():
            measured = {update: sums[update] for update in updates if update in sums}
            yield from self._enter(self._ledgers[line], chains, measured, evaluations)

    def at_the_end(self) -> Iterator[tuple[Place, Wrong]]:
        """Yield the lines whose updates were lost throughout the run."""
        ledgers = (ledger for ledger in self._ledgers.values() if ledger.learns_nothing)
        yield from filter(None, (ledger.finding(is_stall=False) for ledger in ledgers))

    def _repeated(self, chains: Chains) -> dict[Hashable, list[Update]]:
        """Return, by line, the updates whose old value that same line made."""
        found: dict[Hashable, list[Update]] = defaultdict(list)
        made: dict[Hashable, set[Var]] = defaultdict(set)
        for end in filter(chains.is_end, chains.flow.sources):
            updates = chains.updates_ending_at(end)
            if update := next((each for each in updates if self._repeats(each, chains)), None):
                found[source_key(end)].append(update)
        for var, source in chains.flow.results.items():
            start, chain = chains.carried_from(source)
            if isinstance(start, Visit) and chains.is_end(start):
                made[source_key(start)].add(var)
            elif isinstance(start, Var) and chain and chains.is_a_decay(chain[-1][0]):
                made[source_key(chain[-1][0])].add(var)
                if self._repeats(decay := Update(start, chain), chains):
                    found[source_key(decay.end)].append(decay)
        self._made |= made
        return found

    def _firsts(
        self, chains: Chains, repeated: dict[Hashable, list[Update]]
    ) -> dict[Hashable, list[Update]]:
        """Return what may be the first updates of each new line, before any loop shows."""
        found: dict[Hashable, list[Update]] = defaultdict(list)
        new = {*self._made, *repeated}.difference(self._ledgers)
        later = {update.end for updates in repeated.values() for update in updates}
        for end in filter(chains.is_end, chains.flow.sources if new else ()):
            if end not in later and (line := source_key(end)) in new:
                found[line] += chains.updates_ending_at(end)
        return found

    def _repeats(self, update: Update, chains: Chains) -> bool:
        line, old = source_key(update.end), update.old
        if not isinstance(old, Var):
            return old is not None and chains.is_end(old) and source_key(old) == line
        # Only early checks follow each other, so a loop is remembered.
        loop = line, update.side
        if old in self._made.get(line, ()):
            self._loops.add(loop)
        return loop in self._loops

    def _enter(
        self,
        ledger: _Ledger,
        chains: Chains,
        measured: dict[Update, _Sums],
        evaluations: int,
    ) -> Iterator[OpError | tuple[Place, Wrong]]:
        updates, sums = list(measured), list(measured.values())
        wanted, lost, error, *_ = map(sum, zip(_Sums(0, 0, 0, 0, 0), *sums, strict=True))
        if not 0 < wanted < float("inf"):
            return
        continued = {update.old for update in updates}
        last = [measured[update] for update in updates if update.end not in continued]
        size = sum(row.size for row in last)
        worst = max(updates, key=lambda update: measured[update].lost)
        depth = len(updates) // len(last)
        dtype = worst.end.node.outputs[0].dtype
        is_gradient = chains.adds_a_gradient(worst)
        # Updates that depend on the array would have changed had it moved, so they do not add up.
        is_total = not is_gradient and chains.is_a_total(worst)
        ledger.has_learned |= _has_learned(sums, depth)
        if is_total:  # before it stalls, it rounds each term the same way
            stalls = abs(error) > compare.tolerance(dtype) * size
            stalls |= any(row.lost > _STALLED * row.wanted for row in sums)
        else:
            stalls = not is_gradient and not ledger.has_learned and lost > _STALLED * wanted
        if stalls and depth >= _SHORTEST_CHAIN:
            yield OpError("stall", tuple(u.end for u in updates), _lost_in(chains.flow, worst))
        if not is_gradient and not any(isinstance(update.old, Var) for update in updates):
            return  # as for the layers of a residual stream
        ledger.steps += evaluations * depth
        ledger.wanted += evaluations * wanted
        ledger.lost += evaluations * lost
        if not ledger.sizes and depth > 1:  # the only evaluation may hold all steps
            half = sum(row.wanted for row in sums[: len(sums) // 2])
            ledger.sizes.append((ledger.steps // 2, half / (len(sums) // 2)))
        ledger.sizes.append((ledger.steps, wanted / len(sums)))
        ledger.matters |= is_gradient or ledger.lost > step_of(dtype) * size
        ledger.lags = sum(row.lag for row in last) > compare.tolerance(dtype) * size
        is_stalled = is_total and lost > _STALLED * wanted
        drift = 0.0 if ledger.drift is None else ledger.drift + evaluations * error
        ledger.drift = drift if is_stalled else None
        has_stalled = is_stalled and abs(drift) > compare.tolerance(dtype) * size
        if has_stalled or (ledger.learns_nothing and ledger.example is None):
            found = _lost_in(chains.flow, worst)
            ledger.example = place_of(worst.end, found), found
        if has_stalled or (ledger.learns_nothing and ledger.steps >= _PATIENCE):
            yield from filter(None, [ledger.finding(is_stall=has_stalled and ledger.has_learned)])


def _is_applied(measured: dict[Update, _Sums]) -> bool:
    """Return whether most of some updates were applied, whichever operand is the old value."""
    sides: dict[Hashable, list[_Sums]] = defaultdict(list)
    for update, sums in measured.items():
        sides[update.side].append(sums)
    return bool(sides) and all(_has_learned(each, 1) for each in sides.values())


def _has_learned(sums: list[_Sums], steps: int) -> bool:
    """Return whether most of the updates were applied, in all steps or in the first."""
    parts = sums, sums[: len(sums) // steps]
    return any(sum(x.lost - _LEARNING * x.wanted for x in part) < 0 for part in parts)


def _run_on(value: mx.array, link: Link, runs: dict[Visit, OpRun]) -> mx.array:
    """Run an op in float32, with a value in the place of the operand that it carries on."""
    visit, at = link
    template, operands = trees.split(runs[visit].call)
    operands[at] = value
    return run_op(visit.node, with_wide_floats(trees.fill(template, operands)))[0]


def _exactly(update: Update, runs: dict[Visit, OpRun]) -> tuple[mx.array, mx.array, mx.array]:
    """Return the old value, the new one in float32, and the largest step between its ops."""
    first, at = update.chain[0]
    old = trees.arrays(runs[first].call)[at]
    value, largest = old.astype(mx.float32), mx.array(0.0)
    for link in update.chain:
        new = _run_on(value, link, runs)
        value, largest = new, mx.maximum(largest, mx.abs(new - value))
    return old, value, largest


def _factor(chain: tuple[Link, ...], runs: dict[Visit, OpRun]) -> mx.array:
    """Return the number by which some ops scale a value."""
    value = mx.array(1.0)
    for link in chain:
        value = _run_on(value, link, runs)
    return value


def _rate(mix: Mix, runs: dict[Visit, OpRun]) -> mx.array:
    """Return the share of the way to its target that an average goes, or 0 if it is no average."""
    rate = mx.abs(_factor(mix.taken, runs))
    excess = _factor(mix.kept, runs) - 1 + (0 if mix.is_of_the_gap else rate)
    return mx.where(mx.abs(excess) < _UNEVEN * rate, rate, 0)


def _measure(update: Update, mix: Mix | None, runs: dict[Visit, OpRun]) -> mx.array:
    """Return the `_Sums` of an update, lazily."""
    (old, exact, largest), new = _exactly(update, runs), runs[update.end].outputs[0]
    change, step = exact - old, step_of(new.dtype)
    # In an average that has converged, the decay and the increment cancel but for rounding.
    change = mx.where(mx.abs(change) > 2 * step * largest, change, 0)
    lost = mx.where(new == old, change, 0)
    lag = mx.array(0.0)
    if mix is not None:
        # An average stands still while its target is within step / (2 * rate) of it, at most.
        rate = _rate(mix, runs)
        lost = mx.where(2 * rate * compare.tolerance(new.dtype) > step, 0, lost)
        lag = mx.where((rate > 0) & (rate < step), abs(change) / rate, 0)
    return mx.stack([x.sum() for x in (abs(change), abs(lost), exact - new, abs(exact), lag)])


def _runs_of(flow: Flow, links: Iterable[Link]) -> dict[Visit, OpRun]:
    """Replay a graph, and keep only the ops of some updates, so that MLX frees the rest."""
    needed = {visit for visit, _ in links}
    return {run.visit: run for run in op_runs(flow.graph) if run.visit in needed} if needed else {}


def _measured(chains: Chains, updates: list[Update]) -> dict[Update, _Sums]:
    mixes = {update: chains.mix_in(update) for update in updates}
    links = {update: update.chain + (mix.taken if mix else ()) for update, mix in mixes.items()}
    runs = _runs_of(chains.flow, (link for each in links.values() for link in each))
    updates = [update for update in updates if all(visit in runs for visit, _ in links[update])]
    pending = {i: _measure(update, mixes[update], runs) for i, update in enumerate(updates)}
    runs.clear()
    pieces = limits.eval_in_batches(pending)
    return {updates[i]: _Sums(*x.tolist()) for piece in pieces for i, x in piece.items()}


def _lost_in(flow: Flow, update: Update) -> Difference:
    runs = _runs_of(flow, update.chain)
    (old, exact, _), new = _exactly(update, runs), runs[update.end].outputs[0]
    is_lost = (new == old) & (exact != old)
    return difference(new, mx.where(is_lost, exact, new) if is_lost.any() else exact)

"""Follows arrays that one line updates again and again, such as weights and running totals.

An update that rounds away is rounded correctly, and only its repetition does harm. So each line
has a ledger of what was lost, over all evaluations that were checked.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from mlxnan.checks import compare
from mlxnan.checks.dtypes import NARROW
from mlxnan.core.source import Place
from mlxnan.graph import ops, trees
from mlxnan.graph.nodes import Var
from mlxnan.graph.walk import Visit
from mlxnan.replay import limits
from mlxnan.replay.edits import source_key
from mlxnan.report.sections.verify import Cause, Difference, Wrong
from mlxnan.verify.finding import OpError, difference, place_of
from mlxnan.verify.flow import Flow, Source
from mlxnan.verify.rounding import step_of
from mlxnan.verify.runs import OpRun, op_runs, run_op, with_wide_floats

# Shares of the updates that are lost, by their size.
_NOTHING_LEARNED = 0.8  # over the whole run
_LEARNING = 0.5  # in one check. What is lost after that may be convergence.
_STALLED = 0.9
_PATIENCE = 256  # steps before a run is stopped for it
_GROWING = 1.6  # since half as many steps. In a warm-up they double.
_SHORTEST_CHAIN = 8  # updates in one evaluation, for a replay to show what their loss does
_ADDS = ("add", "subtract")

Link = tuple[Visit, int]  # an op, and the position of the operand that it carries on


@dataclass(frozen=True)
class _Update:
    """The ops from an array's last value to its next. At most one of them adds."""

    old: Source
    chain: tuple[Link, ...]

    @property
    def end(self) -> Visit:
        return self.chain[-1][0]

    @property
    def side(self) -> int:
        """The position of the old value among the operands of the addition."""
        return next((at for visit, at in self.chain if ops.display_name(visit.node) in _ADDS), 0)


class _Sums(NamedTuple):
    """One update, added up over its elements."""

    wanted: float  # the size of the exact change
    lost: float  # of that, where the array stays as it was
    error: float  # of the new values, with its sign
    size: float  # of the new values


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

    def finding(self, is_stall: bool) -> tuple[Place, Wrong] | None:
        if self.example is None:
            return None
        place, found = self.example
        cause: Cause = "stall" if is_stall else "lost-update"
        share = self.lost / self.wanted
        return place, Wrong(cause, "float32", found, lost=share, steps=self.steps)

    @property
    def learns_nothing(self) -> bool:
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
        chains = _Chains(flow)
        lines = self._repeated(chains)
        lines = {line: each for line, each in lines.items() if not chains.is_compensated(each[0])}
        firsts = self._firsts(chains, lines)
        sums = _measured(flow, [u for each in (*lines.values(), *firsts.values()) for u in each])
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

    def _repeated(self, chains: "_Chains") -> dict[Hashable, list[_Update]]:
        """Return, by line, the updates whose old value that same line made."""
        found: dict[Hashable, list[_Update]] = defaultdict(list)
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
                if self._repeats(decay := _Update(start, chain), chains):
                    found[source_key(decay.end)].append(decay)
        self._made |= made
        return found

    def _firsts(
        self, chains: "_Chains", repeated: dict[Hashable, list[_Update]]
    ) -> dict[Hashable, list[_Update]]:
        """Return what may be the first updates of each new line, before any loop shows."""
        found: dict[Hashable, list[_Update]] = defaultdict(list)
        new = {*self._made, *repeated}.difference(self._ledgers)
        later = {update.end for updates in repeated.values() for update in updates}
        for end in filter(chains.is_end, chains.flow.sources if new else ()):
            if end not in later and (line := source_key(end)) in new:
                found[line] += chains.updates_ending_at(end)
        return found

    def _repeats(self, update: _Update, chains: "_Chains") -> bool:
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
        chains: "_Chains",
        measured: dict[_Update, _Sums],
        evaluations: int,
    ) -> Iterator[OpError | tuple[Place, Wrong]]:
        updates, sums = list(measured), list(measured.values())
        wanted, lost, error, _ = map(sum, zip(_Sums(0, 0, 0, 0), *sums, strict=True))
        if not 0 < wanted < float("inf"):
            return
        continued = {update.old for update in updates}
        size = sum(row.size for row, u in zip(sums, updates, strict=True) if u.end not in continued)
        worst = max(updates, key=lambda update: measured[update].lost)
        depth = len(updates) // sum(update.end not in continued for update in updates)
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
        is_stalled = is_total and lost > _STALLED * wanted
        drift = 0.0 if ledger.drift is None else ledger.drift + evaluations * error
        ledger.drift = drift if is_stalled else None
        has_stalled = is_stalled and abs(drift) > compare.tolerance(dtype) * size
        if has_stalled or (ledger.learns_nothing and ledger.example is None):
            found = _lost_in(chains.flow, worst)
            ledger.example = place_of(worst.end, found), found
        if has_stalled or (ledger.learns_nothing and ledger.steps >= _PATIENCE):
            yield from filter(None, [ledger.finding(is_stall=has_stalled and ledger.has_learned)])


class _Chains:
    """Finds the updates in a graph."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow

    def is_end(self, visit: Visit) -> bool:
        """Return whether an op rounds a sum to a narrow float: an addition, or a cast."""
        node, name = visit.node, self.flow.names[visit]
        if node.outputs[0].dtype not in NARROW or not node.inputs:
            return False
        is_rounding = name == "astype" and node.inputs[0].dtype == mx.float32
        return (name in _ADDS or is_rounding) and not visit.site.allowed

    def is_a_decay(self, visit: Visit) -> bool:
        """Return whether an op that carries a narrow float on also scales it."""
        is_narrow = visit.node.outputs[0].dtype in NARROW and not visit.site.allowed
        return is_narrow and self.flow.names[visit] in ("multiply", "divide")

    def carried_from(self, source: Source) -> tuple[Source, tuple[Link, ...]]:
        """Follow a value back through casts, clips and scalings, and return them too."""
        chain: tuple[Link, ...] = ()
        while isinstance(source, Visit) and not self.is_end(source):
            if self.flow.names[source] not in ops.CARRY_A_STATE or not (at := _whole(source)):
                break
            # A scalar that is scaled by a scalar array could be either of them.
            if len(at) > 1 and source.node.outputs[0].shape:
                break
            chain = (source, at[0]), *chain
            source = self.flow.sources[source][at[0]]
        return source, chain

    def updates_ending_at(self, end: Visit) -> Iterator[_Update]:
        """Yield an update for each operand of the addition that may be the old value."""
        add: Source = end
        tail: tuple[Link, ...] = ()
        if self.flow.names[end] == "astype":
            add, tail = self.carried_from(self.flow.sources[end][0])
            tail = (*tail, (end, 0))
        if isinstance(add, Visit) and self.flow.names[add] in _ADDS:
            for at in _whole(add):
                old, head = self.carried_from(self.flow.sources[add][at])
                yield _Update(old, (*head, (add, at), *tail))

    def _increments(self, update: _Update) -> list[Source]:
        adds = [link for link in update.chain if self.flow.names[link[0]] in _ADDS]
        return [x for add, at in adds for i, x in enumerate(self.flow.sources[add]) if i != at]

    def adds_a_gradient(self, update: _Update) -> bool:
        """Return whether what an update adds is computed from a gradient."""
        starts = [None, *(var for var, held in self.flow.graph.inputs.items() if held.is_gradient)]
        return not {*starts, *self.flow.after(starts)}.isdisjoint(self._increments(update))

    def is_a_total(self, update: _Update) -> bool:
        """Return whether an update adds something that is independent of the array, and no more."""
        if any(self.flow.names[visit] not in (*_ADDS, "astype") for visit, _ in update.chain):
            return False
        return set(self.flow.after([update.old])).isdisjoint(self._increments(update))

    def is_compensated(self, update: _Update) -> bool:
        """Return whether the program works out what was lost, as a Kahan sum does."""
        flow, shape = self.flow, update.end.node.outputs[0].shape

        def is_a_sum(visit: Visit) -> bool:
            return flow.names[visit] in _ADDS and visit.node.outputs[0].shape == shape

        def is_a_cast(visit: Visit) -> bool:
            return flow.names[visit] == "astype"

        earlier = [update.old, *(visit for visit, _ in update.chain[:-1])]
        from_old = flow.after(earlier, lambda visit: visit != update.end and is_a_cast(visit))
        changes = set(filter(is_a_sum, flow.after([update.end], is_a_cast))).intersection(from_old)
        if flow.names[update.end] == "astype":  # the difference from the wide sum is what was lost
            return any(not set(flow.sources[visit]).isdisjoint(earlier[-1:]) for visit in changes)
        return any(map(is_a_sum, flow.after(changes, is_a_cast)))


def _is_applied(measured: dict[_Update, _Sums]) -> bool:
    """Return whether most of some updates were applied, whichever operand is the old value."""
    sides: dict[Hashable, list[_Sums]] = defaultdict(list)
    for update, sums in measured.items():
        sides[update.side].append(sums)
    return bool(sides) and all(_has_learned(each, 1) for each in sides.values())


def _has_learned(sums: list[_Sums], steps: int) -> bool:
    """Return whether most of the updates were applied, in all steps or in the first."""
    parts = sums, sums[: len(sums) // steps]
    return any(sum(x.lost - _LEARNING * x.wanted for x in part) < 0 for part in parts)


def _whole(visit: Visit) -> list[int]:
    """Return the positions of the operands that have the shape of the output."""
    shape = visit.node.outputs[0].shape
    return [i for i, var in enumerate(visit.node.inputs) if var.shape == shape]


def _exactly(update: _Update, runs: dict[Visit, OpRun]) -> tuple[mx.array, mx.array, mx.array]:
    """Return the old value, the new one in float32, and the largest step between its ops."""
    first, at = update.chain[0]
    old = trees.arrays(runs[first].call)[at]
    value, largest = old.astype(mx.float32), mx.array(0.0)
    for visit, at in update.chain:
        template, operands = trees.split(runs[visit].call)
        operands[at] = value
        (new,) = run_op(visit.node, with_wide_floats(trees.fill(template, operands)))
        value, largest = new, mx.maximum(largest, mx.abs(new - value))
    return old, value, largest


def _measure(update: _Update, runs: dict[Visit, OpRun]) -> mx.array:
    """Return the `_Sums` of an update, lazily."""
    (old, exact, largest), new = _exactly(update, runs), runs[update.end].outputs[0]
    change = exact - old
    # In an average that has converged, the decay and the increment cancel but for rounding.
    change = mx.where(mx.abs(change) > 2 * step_of(new.dtype) * largest, change, 0)
    lost = mx.where(new == old, change, 0)
    return mx.stack([x.sum() for x in (abs(change), abs(lost), exact - new, abs(exact))])


def _runs_of(flow: Flow, updates: list[_Update]) -> dict[Visit, OpRun]:
    """Replay a graph, and keep only the ops of some updates, so that MLX frees the rest."""
    needed = {visit for update in updates for visit, _ in update.chain}
    return {run.visit: run for run in op_runs(flow.graph) if run.visit in needed} if needed else {}


def _measured(flow: Flow, updates: list[_Update]) -> dict[_Update, _Sums]:
    runs = _runs_of(flow, updates)
    updates = [update for update in updates if all(visit in runs for visit, _ in update.chain)]
    pending = {i: _measure(update, runs) for i, update in enumerate(updates)}
    runs.clear()
    pieces = limits.eval_in_batches(pending)
    return {updates[i]: _Sums(*x.tolist()) for piece in pieces for i, x in piece.items()}


def _lost_in(flow: Flow, update: _Update) -> Difference:
    runs = _runs_of(flow, [update])
    (old, exact, _), new = _exactly(update, runs), runs[update.end].outputs[0]
    is_lost = (new == old) & (exact != old)
    return difference(new, mx.where(is_lost, exact, new) if is_lost.any() else exact)

"""Finds the batch: the arrays that enter a graph with one row for each example.

Taps are grouped where an op hands the first axis of an operand on to its output. A group that
starts from data is a batch. This only chooses what to try: replays decide what is reported.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from mlxnan import compat
from mlxnan.context.weights import weight_taps
from mlxnan.graph import indexing, ops, trees
from mlxnan.origin.births import BirthAnalysis
from mlxnan.replay.tapped_run import op_name, operands


@dataclass(frozen=True)
class BatchAxis:
    """A batch of `size` rows, and the taps that hold them."""

    size: int
    sources: list[int]  # the taps at which the rows enter: x, y, lengths, a cache, noise
    given: list[int]  # those of them that are no masks, ranges or noise of the model's own
    members: set[int]  # all that have the rows on their first axis, maybe flattened with the next


@dataclass(eq=False)
class _Group:
    members: set[int] = field(default_factory=set)
    sources: list[int] = field(default_factory=list)
    left: bool = False  # it goes through a product, as data does
    right: bool = False  # it is the matrix of a product, or the table of a lookup
    shared: bool = False  # every row of something else gets all of it, as with a bias


def find(analysis: BirthAnalysis, origin: int) -> BatchAxis | None:
    """Return the batch that the origin depends on, if it has more than one row."""
    axes, tapped = _Axes(analysis, origin), analysis.tapped
    upstream = tapped.ancestors([origin], tapped.values)
    groups = [group for group in axes.groups() if axes.may_be_data(group)]
    behind = [g for g in groups if any(i in upstream and axes.is_given(i) for i in g.sources)]
    behind = [g for g in behind if any(tapped.layouts[i].ndim > 1 for i in g.members)]
    if not behind:
        return None
    at_origin = [origin, *operands(tapped, origin)]
    main = max(behind, key=lambda g: (not g.members.isdisjoint(at_origin), len(g.members)))
    size = min(axes.rows(i) for i in main.sources)
    sources = [i for i in main.sources if axes.rows(i) % size == 0]
    # Labels, lengths and a second tower may meet the rest only after a transpose or a sum.
    for group in groups:
        if group is not main:
            others = [i for i in group.sources if axes.rows(i) == size and axes.is_given(i)]
            sources += [
                i for i in others if not group.shared and not compat.may_be_a_key(tapped.layouts[i])
            ]
    given = list(filter(axes.is_given, sources))
    return BatchAxis(size, sources, given, main.members) if size > 1 else None


class _Axes:
    def __init__(self, analysis: BirthAnalysis, origin: int) -> None:
        self.tapped = tapped = analysis.tapped
        self.depth = len(analysis.site(origin).stack)
        weights = set(weight_taps(analysis))
        self.learned = tapped.descendants(weights | self._differentiated(), tapped.values)
        self.initialisers = tapped.ancestors(weights, tapped.values.keys() - self.learned) | weights
        starts = [i for i in tapped.values if not tapped.taps[i].visit and not tapped.parents[i]]
        starts += [i for i in tapped.values if self._writes_some_rows(i)]
        self.varying = tapped.descendants(starts, tapped.values)  # more than masks and ranges

    def rows(self, i: int) -> int:
        shape = self.tapped.layouts[i].shape
        return shape[0] if shape else 0

    def _differentiated(self) -> set[int]:
        """Return the plain arrays whose gradient the program takes, which count as weights."""
        tapped = self.tapped
        ports = {(s.visit, s.position) for s in tapped.taps if s.side == "operand" and s.backward}
        uses = ((i, tapped.taps[i]) for i in tapped.values)
        read = (i for i, s in uses if s.side == "operand" and (s.visit, s.position) in ports)
        return {parent for i in read for parent in tapped.parents[i]}

    def groups(self) -> list[_Group]:
        tapped = self.tapped
        group_of: dict[int, _Group] = defaultdict(_Group)
        for i in tapped.values:
            if not self.rows(i) or i in self.initialisers:
                continue
            carriers = [j for j in self._carriers(i) if j in group_of]
            group = max((group_of[j] for j in carriers), key=lambda g: len(g.members), default=None)
            group = group or _Group()
            for other in {group_of[j] for j in carriers} - {group}:
                group.members |= other.members
                group.sources += other.sources
                group_of.update(dict.fromkeys(other.members, group))
            group.members.add(i)
            group_of[i] = group
            if not carriers and self._is_source(i):
                group.sources.append(i)
        self._note_uses(group_of)
        return list(dict.fromkeys(group_of.values()))

    def _carriers(self, i: int) -> list[int]:
        """Return the taps whose first axis becomes that of this one."""
        tapped, tap, name = self.tapped, self.tapped.taps[i], op_name(self.tapped.taps[i])
        if tap.derivative or tap.visit is None:
            return []
        if tap.side == "operand":
            shape = tapped.layouts[i].shape
            return [j for j in tapped.parents[i] if tapped.layouts[j].shape == shape]
        if not tap.is_computed:
            return []
        given = [j for j in operands(tapped, i) if self.rows(j)]
        if tap.batch:
            return [j for j in given if tapped.taps[j].batch]
        if name in ops.RESHAPES:
            merges = given and self.rows(i) % self.rows(given[0]) == 0
            return given if merges or i in self.learned else []
        if self._writes_some_rows(i) and i not in self.learned:
            return []  # the program is still building its batch
        return [j for j in self._row_wise(i, given) if self.rows(j) == self.rows(i)]

    def _row_wise(self, i: int, given: list[int]) -> list[int]:
        layouts, name = self.tapped.layouts, op_name(self.tapped.taps[i])
        same_rank = [j for j in given if layouts[j].ndim == layouts[i].ndim]
        if name in ops.ELEMENTWISE:
            return same_rank
        if name in ops.TRANSPOSES:
            return given if layouts[i].ndim > 2 else []
        if name in ops.LOOKUPS:
            return given[1:] if len(given) == 2 else given
        if name == "addmm":
            return given[1:2]
        if name.startswith("conv") or (name in {*ops.PRODUCTS, "einsum"} and layouts[i].ndim < 3):
            return given[:1]
        return given[:1] + same_rank

    def _writes_some_rows(self, i: int) -> bool:
        tap = self.tapped.taps[i]
        if tap.visit is None or not tap.is_computed or tap.derivative:
            return False
        node = tap.visit.node
        if not indexing.writes_a_subscript(node.op):
            return False
        index = node.template[0][1]
        first = index[0] if isinstance(index, tuple) and index else index
        if first is trees.Hole and node.op != "array.__setitem__":
            return False  # it adds data up by class or cluster
        return first is not Ellipsis and not (isinstance(first, slice) and first == slice(None))

    def _is_source(self, i: int) -> bool:
        """Return whether it is data, a draw or a selection from data, and nothing computed."""
        tap, name = self.tapped.taps[i], op_name(self.tapped.taps[i])
        if i in self.learned or tap.derivative or tap.side not in ("input", "output"):
            return False
        selects = name in ops.MOVES - ops.TRANSPOSES or self._writes_some_rows(i)
        return selects or name == "input" or name.startswith("random.") or i not in self.varying

    def is_given(self, i: int) -> bool:
        """Return False for the ranges, masks and noise that the failing code makes for itself."""
        visit = self.tapped.taps[i].visit
        if visit is None:
            return True
        is_outside = visit.parent is None and visit.site.module is None
        if visit.node.op.startswith("random."):
            return is_outside
        return i in self.varying or (is_outside and len(visit.site.stack) < self.depth)

    def _note_uses(self, group_of: dict[int, _Group]) -> None:
        tapped = self.tapped
        for i, output in tapped.layouts.items():
            tap, name = tapped.taps[i], op_name(tapped.taps[i])
            if tap.side != "output" or tap.derivative:
                continue
            given = operands(tapped, i)
            if name in ops.LOOKUPS and len(given) == 2:
                group_of[given[0]].right = True
            elif name not in ops.MOVES:
                for j in given if name in ops.ELEMENTWISE or name == "addmm" else given[1:]:
                    group_of[j].shared |= tapped.layouts[j].ndim < output.ndim or name == "einsum"
            factors = given[1:] if name == "addmm" else given
            if (name in ops.PRODUCTS or name.startswith("conv")) and len(factors) > 1:
                self._note_product(group_of, factors[0], factors[1], is_batched=name == "matmul")

    def _note_product(
        self, group_of: dict[int, _Group], left: int, right: int, is_batched: bool
    ) -> None:
        group_of[left].left = True
        if any(group_of[i] is group_of[right] for i in self._before_transpose(left)):
            return  # a covariance
        for i in (right, *self._before_transpose(right)):
            group_of[i].right |= self.tapped.layouts[i].ndim < 3 or not is_batched

    def _before_transpose(self, operand: int) -> list[int]:
        made = self.tapped.parents[operand]
        is_transposed = made and op_name(self.tapped.taps[made[0]]) in ops.TRANSPOSES
        return operands(self.tapped, made[0]) if is_transposed else []

    def may_be_data(self, group: _Group) -> bool:
        """Return False for moments, which meet gradients, and for the matrices of products."""
        has_gradient = any(self.tapped.taps[i].objective == "gradient" for i in group.members)
        return bool(group.sources) and not has_gradient and (group.left or not group.right)

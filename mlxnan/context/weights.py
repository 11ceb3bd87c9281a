"""Finds a model's weights among the taps, and those that fail by being all zeros."""

import math

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.core.search import earliest_enough
from mlxnan.graph.ops import LOOKUPS
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.search import BadElement
from mlxnan.replay import limits
from mlxnan.replay.one_op import element
from mlxnan.replay.safety import crashing_op
from mlxnan.replay.tapped_run import (
    Replays,
    TappedRun,
    op_name,
    operands,
    unmoved,
    until_out_of_replays,
)


def weight_taps(analysis: BirthAnalysis) -> dict[int, str]:
    """Return the name of each weight, by the tap where it enters or is made."""
    tapped, names, found = analysis.tapped, analysis.names, {}
    for i in tapped.values:
        tap = tapped.taps[i]
        if tap.derivative or tap.side == "result":
            continue
        is_weight = tap.var in names.weights or tap.var in names.checkpoint
        if tap.side != "operand" and is_weight:
            found[i] = str(names.of([tap.var])[0])
        elif tap.side == "operand" and tap.visit and tapped.parents[i]:
            # What an earlier compiled call of the evaluation returned goes by another `Var` here.
            module, attribute = tap.visit.site.module, tap.visit.node.weights.get(tap.var)
            if module is not None and attribute is not None:
                found.setdefault(tapped.parents[i][0], module.name(attribute))
    return found


def weight_behind(tapped: TappedRun, weights: dict[int, str], i: int) -> int | None:
    """Return the weight that a tap is, apart from being moved. A lookup in one gives data."""
    for j in unmoved(tapped, i):
        if j in weights:
            return j
        is_lookup = tapped.taps[j].side == "output" and op_name(tapped.taps[j]) in LOOKUPS
        if is_lookup and len(operands(tapped, j)) > 1:
            break
    return None


def failing_zero_weights(
    tapped: TappedRun, weights: dict[int, str], origin: BadElement
) -> list[str]:
    """Return the all-zero weights that cause the origin, as after a lenient `load_weights`.

    Biases and LoRA's second matrix start at zero on purpose, so other values must cure it.
    """
    tap = origin.birth.tap
    if not _is_given_a_zero(tapped, origin):
        return []
    upstream = tapped.ancestors([tap], tapped.values)
    zero = _all_zero(tapped, [i for i in weights if i in upstream])
    if not zero or crashing_op(tapped.graph):
        return []
    zero = [i for i in _more_than_added(tapped, weights, upstream) if i in zero]
    direct = tapped.ancestors([tap], upstream - _corrections(tapped, upstream))
    zero = [i for i in zero if i in direct]
    # `_other_values` makes each of them in float32, twice over.
    limits.room_for_an_experiment().require(sum(8 * tapped.layouts[i].size for i in zero))
    replays = Replays(tapped)

    def cures(some: list[int]) -> bool:
        now = replays.run({i: _other_values(tapped.values[i]) for i in some}, tap)
        return not masks.bad(now[origin.index])

    needed: list[int] = []
    with until_out_of_replays():
        needed = zero if zero and cures(zero) else []
        needed = earliest_enough(needed, cures)
    return list(dict.fromkeys(weights[i] for i in needed))


def _all_zero(tapped: TappedRun, taps: list[int]) -> list[int]:
    layouts, found = tapped.layouts, set[int]()
    real = (i for i in taps if layouts[i].size and mx.issubdtype(layouts[i].dtype, mx.floating))
    for piece in tapped.values.stream(real):
        # The first element settles it for nearly all, without a pass over the whole model.
        first = masks.nonempty({i: x[(0,) * x.ndim] == 0 for i, x in piece.items()})
        found.update(masks.nonempty({i: ~piece[i].any() for i in first}))
    return [i for i in taps if i in found]


def _is_given_a_zero(tapped: TappedRun, origin: BadElement) -> bool:
    """Return whether the op got a zero. An overflow may vanish with any change to the weights."""
    found = element(tapped, origin.birth.tap, origin.index)
    if found is None:
        return False
    if (numbers := found.numbers()) is not None:
        return 0 in numbers
    arrays = [mx.atleast_1d(x) for x in found.operands if isinstance(x, mx.array)]
    may_be_overflow = not found.derivative and abs(found.value) == math.inf
    return not may_be_overflow and any(not x.any(axis=-1).all() for x in arrays)


def _more_than_added(tapped: TappedRun, weights: dict[int, str], within: set[int]) -> list[int]:
    """Return the weights by first use, without biases, whose values would only hide a zero."""
    found = []
    for i in sorted(within):
        tap = tapped.taps[i]
        if tap.is_computed and weight_behind(tapped, weights, i) is None:
            given, name = operands(tapped, i), op_name(tap)
            if name in ("add", "subtract") and len(given) > 1:
                continue
            scaling = given[1:] if name == "addmm" else given
            scaling = given[:2] if name == "fast.layer_norm" else scaling
            found += [weight_behind(tapped, weights, j) for j in scaling]
    return [i for i in dict.fromkeys(found) if i is not None]


def _corrections(tapped: TappedRun, taps: set[int]) -> set[int]:
    """Return the sums with a matrix that has values, as in LoRA. A zero is then no cause."""
    forward = (i for i in taps if tapped.taps[i].is_computed and not tapped.taps[i].derivative)
    sums = {i: operands(tapped, i) for i in forward if op_name(tapped.taps[i]) == "add"}
    matrices = {j for each in sums.values() if each[1:] for j in each if tapped.layouts[j].ndim > 1}
    with_values: set[int] = set()
    for piece in tapped.values.stream(matrices):
        with_values.update(masks.nonempty({j: x.any() for j, x in piece.items()}))
    return {i for i, terms in sums.items() if not with_values.isdisjoint(terms)}


def _other_values(like: mx.array) -> mx.array:
    """Return positive values, as a scale or a variance needs, too small to overflow anything."""
    noise = np.random.default_rng(0).random(like.shape, np.float32) + 0.5
    return mx.array(noise / np.sqrt(like.shape[-1] if like.ndim > 1 else 1)).astype(like.dtype)

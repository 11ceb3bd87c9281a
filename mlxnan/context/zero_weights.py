"""Weights that are all zeros and make the origin fail, as after a lenient `load_weights`.

Biases and LoRA's second matrix start at zero on purpose, so being zero is not enough.
"""

import math

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.context.weights import weight_behind
from mlxnan.core.search import earliest_enough
from mlxnan.origin.search import BadElement
from mlxnan.replay import limits
from mlxnan.replay.one_op import element
from mlxnan.replay.reruns import Replays, crashing_op, until_out_of_replays
from mlxnan.replay.tapped_run import TappedRun, op_name, operands


def guilty_weights(tapped: TappedRun, weights: dict[int, str], origin: BadElement) -> list[str]:
    """Those with which, given other values, the origin's element is finite."""
    tap = origin.birth.tap
    if not _is_given_a_zero(tapped, origin):
        return []
    upstream = tapped.ancestors([tap], tapped.values)
    zero = [i for i in weights if i in upstream and _is_all_zero(tapped.values[i])]
    if not zero or crashing_op(tapped.graph):
        return []
    zero = [i for i in _more_than_added(tapped, weights, upstream) if i in zero]
    direct = tapped.ancestors([tap], {i for i in upstream if not _is_correction(tapped, i)})
    zero = [i for i in zero if i in direct]
    # `_other_values` makes each of them in float32, twice over.
    limits.room_for_an_experiment().require(sum(8 * tapped.values[i].size for i in zero))
    replays = Replays(tapped)

    def cures(some: list[int]) -> bool:
        now = replays.run({i: _other_values(tapped.values[i]) for i in some}, [tap])
        mx.eval(now[tap])
        return not masks.bad(now[tap][origin.index])

    guilty: list[int] = []
    with until_out_of_replays():
        guilty = zero if zero and cures(zero) else []
        guilty = earliest_enough(guilty, cures)
    return list(dict.fromkeys(weights[i] for i in guilty))


def _is_all_zero(array: mx.array) -> bool:
    # The first element settles it for nearly all, without a pass over the whole model.
    is_real = mx.issubdtype(array.dtype, mx.floating)
    return is_real and array.size > 0 and not array[(0,) * array.ndim] and not array.any()


def _is_given_a_zero(tapped: TappedRun, origin: BadElement) -> bool:
    """An overflow may come and go with any change to the weights, and proves nothing."""
    found = element(tapped, origin.birth.tap, origin.index)
    if found is None:
        return False
    if (numbers := found.numbers()) is not None:
        return 0 in numbers
    arrays = [mx.atleast_1d(x) for x in found.operands if isinstance(x, mx.array)]
    may_be_overflow = not found.derivative and abs(found.value) == math.inf
    return not may_be_overflow and any(not x.any(axis=-1).all() for x in arrays)


def _more_than_added(tapped: TappedRun, weights: dict[int, str], within: set[int]) -> list[int]:
    """By first use. A bias is left out: other values in it would only hide a zero in the data."""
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


def _is_correction(tapped: TappedRun, i: int) -> bool:
    """A sum with a matrix that has values. If that has a zero, the zero beside it is no cause."""
    tap = tapped.taps[i]
    if not tap.is_computed or tap.derivative or op_name(tap) != "add":
        return False
    terms = [tapped.values[j] for j in operands(tapped, i)]
    return len(terms) > 1 and any(term.ndim > 1 and term.any() for term in terms)


def _other_values(like: mx.array) -> mx.array:
    """Positive, as a scale or a variance must be, and small enough to overflow nothing."""
    noise = np.random.default_rng(0).random(like.shape, np.float32) + 0.5
    return mx.array(noise / np.sqrt(like.shape[-1] if like.ndim > 1 else 1)).astype(like.dtype)

"""The token at which the origin's element was computed."""

import math
from dataclasses import replace
from itertools import dropwhile
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxnan.diagnose import masks
from mlxnan.diagnose.births import Analysis
from mlxnan.diagnose.lineage import op_name, operands, unmoved, value_of
from mlxnan.diagnose.observation import Observation
from mlxnan.diagnose.operands import element
from mlxnan.diagnose.origin import Culprit, Finding
from mlxnan.diagnose.weights import LOOKUPS, weight_behind

# What makes the positions, segments and experts that are looked up in tables too.
_NO_TOKENS = frozenset({"arange", "add", "zeros", "zeros_like", "argpartition", "argsort"})


class Token(NamedTuple):
    row: int | None  # if there are several
    position: int | None
    id: int


def find(analysis: Analysis, finding: Finding, weights: dict[int, str]) -> Token | None:
    """None unless the model looks up tokens, and the element belongs to just one of them."""
    seen = analysis.seen
    path = list(dropwhile(lambda i: weight_behind(seen, weights, i) is not None, finding.path))
    lookup = _embedding(seen, weights, path[0]) if path else None
    if lookup is None:
        return None
    tokens = seen.values[operands(seen, lookup)[1]]
    # A weight's gradient and its update may have the shape of the tokens too, by chance.
    forward = {i for i in seen.values if not seen.signals[i].backward}
    activations = seen.descendants([lookup], forward)
    path = [i for i in path if value_of(seen, i) in activations]
    at = _first_token_reached(analysis, finding.origin, path, tuple(tokens.shape))
    if at is None:
        return None
    row = at[0] if tokens.ndim == 2 and len(tokens) > 1 else None
    before = _tokens_before(seen, lookup, row or 0)
    # Fed one token and no offset, a model with a cache may be anywhere in its sequence.
    position = None if before is None and tokens.shape[-1] == 1 else (before or 0) + at[-1]
    return Token(row, position, tokens[at].item())


def _embedding(seen: Observation, weights: dict[int, str], start: int) -> int | None:
    """The last lookup of token ids before `start`, in the largest table of weights."""
    found = []
    for i in seen.ancestors([start], seen.values):
        signal = seen.signals[i]
        if signal.side != "output" or signal.derivative or op_name(signal) not in LOOKUPS:
            continue
        given = operands(seen, i)
        if len(given) == 2 and weight_behind(seen, weights, given[0]) is not None:
            table, ids = (seen.values[j] for j in given)
            if table.ndim == 2 and ids.ndim in (1, 2) and _maker(seen, given[1]) not in _NO_TOKENS:
                found.append((len(table), i))
    return max(found)[1] if found else None


def _maker(seen: Observation, i: int) -> str:
    return op_name(seen.signals[list(unmoved(seen, i))[-1]])


def _first_token_reached(
    analysis: Analysis, origin: Culprit, path: list[int], shape: tuple[int, ...]
) -> tuple[int, ...] | None:
    """Follow the one element until its array has a vector for each token.

    That leads out of attention heads and sorted experts without knowing either.
    """
    seen = analysis.seen

    def starting_with(axes: tuple[int, ...]) -> list[int]:
        shapes = ((i, tuple(seen.values[i].shape)) for i in path if i in seen.bad)
        return [i for i, own in shapes if axes in (own, own[:-1])]

    per_token = starting_with(shape) or starting_with((math.prod(shape),))
    if not per_token:
        return None
    spoiled = len(_tokens_in(masks.bad(seen.values[per_token[0]]), shape))
    if spoiled > max(1, math.prod(shape) // 2):
        return None  # to name one would say that it is special
    reached = mx.zeros(origin.birth.mask.shape, mx.bool_)
    reached[origin.index] = True
    if per_token[0] != origin.birth.signal:
        spread = analysis.spread([replace(origin.birth, mask=reached)], keep=per_token[:1])
        reached = analysis.reached(spread, per_token[0])
    places = _tokens_in(reached, shape)
    return tuple(places[0].tolist()) if len(places) == 1 else None


def _tokens_in(mask: mx.array, shape: tuple[int, ...]) -> np.ndarray:
    return np.argwhere(np.array(mask.reshape(*shape, -1).any(axis=-1)))


def _tokens_before(seen: Observation, lookup: int, row: int) -> int | None:
    """How many tokens a cache already holds, as the model tells its rotary embedding."""
    for i in seen.values:
        signal = seen.signals[i]
        if i > lookup and signal.side == "output" and op_name(signal) == "fast.rope":
            found = element(seen, i, (0,) * seen.values[i].ndim)
            offset = found.call[1].get("offset") if found else None
            if isinstance(offset, mx.array):
                offset = offset.reshape(-1)[row if offset.size > 1 else 0].item()
            return offset if isinstance(offset, int) else None
    return None

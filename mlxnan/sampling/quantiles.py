"""Keys in the order of the random word that they give, from 0 to 2**32 - 1.

MLX makes each element of a draw from one such word, so drawing with the key of a *rung* shows
what the draw gives at that quantile. No formula of any distribution is repeated here.
"""

import functools
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxnan.sampling.rare_seeds import RARE_SEEDS

WORDS = 2**32
_COMMON_SEEDS = 1 << 16


class QuantileKeys(NamedTuple):
    words: np.ndarray  # ascending
    keys: np.ndarray


@functools.cache
def ladder() -> QuantileKeys:
    seeds = np.array([*RARE_SEEDS, *range(_COMMON_SEEDS)], np.uint64)
    keys = np.stack([seeds // WORDS, seeds % WORDS], axis=1).astype(np.uint32)
    # A new key is two raw words, the same that a draw of two elements starts from.
    words = np.array(mx.vmap(lambda key: mx.random.split(key, 1)[0, 0])(mx.array(keys)))
    order = np.argsort(words)
    return QuantileKeys(words[order].astype(np.float64), keys[order])


def nearest_rungs(words: np.ndarray) -> np.ndarray:
    known = ladder().words
    return np.searchsorted((known[1:] + known[:-1]) / 2, words).astype(np.int32)


class Extreme(NamedTuple):
    """An extreme of a draw. A *depth* is the chance that an element comes at least that near."""

    word: float
    order: str = ""  # of the classes of a categorical draw

    def rungs(self, depths: np.ndarray, above: np.ndarray) -> np.ndarray:
        """A pole in the middle has two sides, and `above` picks one for each element."""
        if self.word in (0, WORDS - 1):
            # The word at the very end already has a chance of one in `WORDS`.
            return nearest_rungs(abs(self.word - np.maximum(depths * WORDS - 0.5, 0)))
        return nearest_rungs(self.word + np.where(above, 0.5, -0.5) * depths * WORDS)


FIRST, LAST = Extreme(0), Extreme(WORDS - 1)

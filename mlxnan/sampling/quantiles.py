"""Keys in the order of the random word that they give, from 0 to 2**32 - 1.

MLX makes each element of a draw from one such word, so drawing with the key at a *quantile index*
shows what the draw gives at that quantile. No formula of any distribution is repeated here.
"""

import functools
from typing import NamedTuple

import mlx.core as mx
import numpy as np

WORDS = 2**32
_COMMON_SEEDS = 1 << 16


class QuantileKeys(NamedTuple):
    """Random keys, and the first word that each gives."""

    words: np.ndarray  # ascending
    keys: np.ndarray


@functools.cache
def quantile_keys() -> QuantileKeys:
    """Return the keys in the order of their words, with many near both ends and the middle."""
    seeds = np.array([*map(int, _RARE_SEEDS.split()), *range(_COMMON_SEEDS)], np.uint64)
    keys = np.stack([seeds // WORDS, seeds % WORDS], axis=1).astype(np.uint32)
    # A new key is two raw words, the same that a draw of two elements starts from.
    words = np.array(mx.vmap(lambda key: mx.random.split(key, 1)[0, 0])(mx.array(keys)))
    order = np.argsort(words)
    return QuantileKeys(words[order].astype(np.float64), keys[order])


def nearest_indices(words: np.ndarray) -> np.ndarray:
    """Return the quantile index of the key whose word is nearest to each of these."""
    known = quantile_keys().words
    return np.searchsorted((known[1:] + known[:-1]) / 2, words).astype(np.int32)


class Extreme(NamedTuple):
    """An end or a zero of a draw. A *tail probability* is the chance of coming that near to it."""

    word: float
    order: str = ""  # of the classes of a categorical draw

    def indices(self, probabilities: np.ndarray, above: np.ndarray) -> np.ndarray:
        """Return the quantile index at each tail probability. `above` picks the side of a zero."""
        if self.word in (0, WORDS - 1):
            # The word at the very end already has a chance of one in `WORDS`.
            return nearest_indices(abs(self.word - np.maximum(probabilities * WORDS - 0.5, 0)))
        return nearest_indices(self.word + np.where(above, 0.5, -0.5) * probabilities * WORDS)


FIRST, LAST = Extreme(0), Extreme(WORDS - 1)


# Seeds whose first words are too rare to search for at run time, from one pass over the seeds below
# 2**33 with Threefry, the generator of every MLX back end. Their words step away from 0, from
# 2**32 - 1 and from both sides of 2**31, a few to each doubling, as far as 2**20.
_RARE_SEEDS = """
    644431437 1655001654 1547584834 7868995224 838821997 1103348332 329205771 4835608061 217970472
    1758455208 4721277091 1724471588 4140574760 2337150648 1632715424 1899910062 2552412177
    713637835 1905835620 7680710422 1790373456 1121280123 1892874676 4457018411 5438216497
    5889636441 4804865304 1906471605 4916807910 5128731427 170721144 1380086867 886548682 2204970611
    646901414 2647343485 2699135181 3552627907 53377924 1027197992 1939822960 7794230 39323444
    3660373 11858680 64838556 36573521 14216719 45481228 25007978 13280058 66130186 4141012 7747073
    59374916 20960159 33216028 64892845 48888666 50329648 25917842 13593943 2530319 32767203 908445
    44592093 61522043 24359005 4644596 57801549 61045914 51129899 12738692 55854529 29957583
    27385052 1490244 55310576 5792815 42656098 62494371 62352523 8167688 63565824 28349724 16599871
    5237945 30991097 62181904 7540019 13903406 1633074799 2479106288 4085147031 2942409484
    5530176607 1695856219 5775262360 779316594 7404229651 1321844368 1533411547 4251361151
    1747473518 550991889 6982169631 1611168688 2207403765 2485323398 3534261815 4451881791
    1517478257 5791847503 1683370869 4482411999 322816423 5860273480 31767305 6826392353 1137363242
    4981525223 3300820795 2241538023 6823227491 1610712194 1710100311 16327331 4349393791 5703022114
    955497425 5596466792 5391912627 2643062651 2078083280 37250616 23825432 50575741 59235374
    31290878 33039331 22609629 56478525 8193922 10857327 15961316 66561561 64766259 15220505
    59455260 12432409 8615736 56654392 16796086 36858440 1720261 50801862 45137645 31222846 63267320
    54103963 46352609 44744963 30252991 34543118 51663747 41553921 51072243 19630572 53713096
    51297278 50393375 48604835 66863170 53872273 52844566 58791636 40481718 66313553 61343000
    54467007 61103315 64168961 45292662 41911060 1354033325 1444808573 996980302 2878271166
    3929607974 6309279837 1505373458 819176833 3565358454 33153912 13060904 20075007 53806275
    29521581 9803345 37285204 35181756 16247046 42455251 8086932 39221940 42419015 29580595 64106664
    21387085 39088065 12193167 14711731 40561079 3649513752 5494045815 415051152 649769724
    1940931102 5876734515 4207227437 1130091807 3886758398 51449455 6879523 53108648 53084151
    46657936 41530768 47742846 35419764 23385064 9522790 12186178 8721632 36322271 40314251 64691220
    14742663 17193730 6989322 49462489 27018677
"""

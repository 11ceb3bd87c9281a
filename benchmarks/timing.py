"""Rivals take turns within one run, and a ratio is the median of the ratios of the rounds.

So a change in the machine's load touches both sides alike.
"""

import statistics
import time
from collections.abc import Callable

Work = Callable[[], object]


def seconds(work: Work, calls: int) -> float:
    if calls > 1:
        work()  # so that no rival pays for what the one before it did to the caches
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def interleave(rivals: list[Work], calls: int, rounds: int = 21) -> list[list[float]]:
    """For each rival, its time in each round."""
    times = [[seconds(work, calls) for work in rivals] for _ in range(rounds)]
    return [list(own) for own in zip(*times, strict=True)]


def ratio(times: list[float], baseline: list[float]) -> float:
    return statistics.median(t / b for t, b in zip(times, baseline, strict=True))

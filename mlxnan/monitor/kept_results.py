"""What the unchecked calls of `every=N` returned, since a NaN there may never reach the state."""

from collections.abc import Iterable

import mlx.core as mx

from mlxnan.checks.dtypes import stream_for
from mlxnan.graph import trees

MOST_BYTES_KEPT = 4096  # as of a loss


class KeptResults:
    """Keeps each small result, and the sum of each large one that the next call does not take."""

    def __init__(self, by_magnitude: bool = False) -> None:
        """With `by_magnitude`, a sum is NaN only if an element is, and not for +inf and -inf."""
        self._by_magnitude = by_magnitude
        self.small: list[mx.array] = []
        self.large: list[mx.array] = []  # of the last call
        self._sums: list[mx.array] = []

    def add(self, returned: list[mx.array]) -> None:
        """Keep what a call returned."""
        for array in returned:
            if array.nbytes <= MOST_BYTES_KEPT:
                self.small.append(trees.snapshot(array))
            elif mx.issubdtype(array.dtype, mx.inexact):
                self.large.append(array)

    def reduce_large(self, next_operands: Iterable[mx.array]) -> None:
        """Let go of the large results. One that goes into the next call is state, and passes on."""
        taken = set(map(id, next_operands))
        arrays = [array for array in self.large if id(array) not in taken]
        if self._by_magnitude:
            arrays = [mx.abs(array, stream=stream_for(array)) for array in arrays]
        sums = list(map(_sum, arrays))
        self.large = []
        for each in sums:
            mx.async_eval(each)  # a lazy sum would hold its array
        self._sums += sums

    def arrays(self) -> list[mx.array]:
        """Return arrays that are all finite if the results were."""
        return self.small + self._sums + self.large


def _sum(array: mx.array) -> mx.array:
    if array.dtype == mx.float64:
        return mx.sum(array, stream=mx.cpu)
    # Scaled, so that finite values do not overflow as they add up.
    return mx.sum(array * 2.0**-14 if array.dtype == mx.float16 else array)

"""Finite values to put in the place of non-finite ones."""

import functools

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.replay.tapped_run import TappedRun

# Healed values are first near 0.5. The others are for ops that fail on that, such as `arccosh`.
SCALES = (1.0, 4.0, 1e-3)


class Healer:
    """Keeps no healed array. Its fillers are views of a few shared buffers."""

    def __init__(self, tapped: TappedRun) -> None:
        self._tapped = tapped
        self._buffers: dict[tuple[mx.Dtype, float], mx.array] = {}
        self._fillers: dict[tuple[tuple[int, ...], mx.Dtype, float], mx.array] = {}

    def healed(self, i: int, scale: float) -> mx.array:
        value = self._tapped.values[i]
        filler = self._filler(value, scale)
        return filler if i in self._tapped.all_nan else mx.where(masks.bad(value), filler, value)

    def replaced(self, i: int, scale: float) -> mx.array:
        """With its finite elements healed as well."""
        value = self._tapped.values[i]
        return self._filler(value, scale) if masks.is_float(value) else value

    def _filler(self, like: mx.array, scale: float) -> mx.array:
        """Uneven, so that a healed matrix is not singular and a healed row has a variance."""
        key = tuple(like.shape), like.dtype, scale
        if key not in self._fillers:
            if key[1:] not in self._buffers or self._buffers[key[1:]].size < like.size:
                tile = (mx.array(_noise()) * scale).astype(like.dtype)
                self._buffers[key[1:]] = mx.tile(tile, like.size // tile.size + 1)
            self._fillers[key] = self._buffers[key[1:]][: like.size].reshape(like.shape)
        return self._fillers[key]


@functools.cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).uniform(0.3, 0.7, 1021).astype(np.float32)

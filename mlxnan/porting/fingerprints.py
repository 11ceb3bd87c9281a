"""Recognises a weight in another model, whatever its name, layout, scale or quantization."""

import math
from collections.abc import Iterable

import numpy as np

from mlxnan.porting.calls import Model, Weight

_SAMPLES = 512
_LEAST_SIZE = 8  # fewer values correlate by chance
_ALIKE = 0.85


def _sample(data: np.ndarray) -> np.ndarray:
    """Return some elements, centred and of length 1. A constant gives zeros."""
    index = np.random.default_rng(0).integers(0, data.size, _SAMPLES)
    sample = np.nan_to_num(data.flat[index].astype(np.float64), posinf=0, neginf=0)
    sample -= sample.mean()
    length = np.linalg.norm(sample)
    return sample / length if length > 1e-12 and data.size >= _LEAST_SIZE else 0 * sample


class Fingerprints:
    """Samples of the reference's weights, each taken when it is first needed."""

    def __init__(self, reference: Model) -> None:
        self._reference = reference
        self._samples: dict[tuple[str, str], np.ndarray] = {}

    def alike(self, data: np.ndarray, paths: Iterable[str]) -> list[tuple[float, str, str]]:
        """Return the correlation, module and name of the weights that resemble one, best first."""
        sample, found = _sample(data), []
        for path in paths:
            for name, weight in self._reference.weights(self._reference.modules[path]).items():
                if math.prod(weight.shape) == data.size:
                    score = float((self._of(path, name, weight) @ sample).max())
                    found.append((round(score, 6), path, name))
        return sorted((each for each in found if each[0] > _ALIKE), key=lambda each: -each[0])

    def _of(self, path: str, name: str, weight: Weight) -> np.ndarray:
        if (path, name) not in self._samples:
            data = weight.read()
            moved = (np.moveaxis(data, axis, -1) for axis in range(min(data.ndim - 1, 2)))
            self._samples[path, name] = np.stack([_sample(each) for each in (data, *moved)])
        return self._samples[path, name]

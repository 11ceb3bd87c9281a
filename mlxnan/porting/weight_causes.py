"""Whether a module's weights explain its error, and what is wrong with them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxnan.porting import relations
from mlxnan.porting.calls import Call, Model, Weight
from mlxnan.porting.fingerprints import Fingerprints
from mlxnan.porting.mlx_model import MlxModel, array_to_numpy, set_weight
from mlxnan.porting.trials import Trial
from mlxnan.porting.values import Layout, Shape
from mlxnan.report.sections.comparison import Cause, CauseKind
from mlxnan.report.words import number

_MOST_LAYOUTS = 6


@dataclass(frozen=True)
class WeightCauses:
    """Proposes other weights for a module of the port."""

    port: MlxModel
    reference: Model
    fingerprints: Fingerprints
    tolerance: float

    def from_reference(self, call: Call, path: str) -> Iterator[Trial]:
        """Yield trials of the weights of the reference's module, in each layout that fits."""
        own = self.port.weights(call.module)
        theirs = self.reference.weights(self.reference.modules[path])
        sources = _sources(own, theirs)
        now = {name: weight.read() for name, weight in own.items()}
        options = {name: _layouts(theirs[x].read(), own[name].shape) for name, x in sources.items()}
        for i in range(min(max(map(len, options.values()), default=0), _MOST_LAYOUTS)):
            right = {name: each[min(i, len(each) - 1)] for name, each in options.items()}
            wrong = [x for x in right if not self._close(now[x], right[x], own[x], exactly=True)]
            if "bias" in own and "bias" not in sources:
                right["bias"], wrong = np.zeros_like(now["bias"]), [*wrong, "bias"]
            if "bias" in theirs and "bias" not in sources.values():
                right["bias"], wrong = theirs["bias"].read(), [*wrong, "bias"]

            def causes(
                right: dict[str, np.ndarray] = right, wrong: list[str] = wrong
            ) -> list[Cause]:
                return [
                    self._describe(name, now[name], right[name], own[name], path)
                    if name in sources
                    else Cause("extra" if name in own else "missing", name)
                    for name in wrong
                ]

            if wrong:
                yield _trial(call, {name: right[name] for name in wrong}, causes)

    def from_itself(self, call: Call) -> Iterator[Trial]:
        """Yield trials of the module's own weights, changed as conventions differ."""

        def edit(name: str, weight: Weight, change: Layout) -> None:
            set_weight(call.module, name, change(weight.read()))

        for name, weight in self.port.weights(call.module).items():
            changes: dict[Cause, Layout] = {}
            if len(weight.shape) == 1:
                changes[Cause("offset", name, "-1")] = lambda data: data + 1
                changes[Cause("offset", name, "+1")] = lambda data: data - 1
            elif len(weight.shape) == 2 and weight.shape[0] == weight.shape[1]:
                changes[Cause("transposed", name)] = np.transpose
            for cause, change in changes.items():
                yield Trial.of(call, cause, functools.partial(edit, name, weight, change))

    def rounding(self, call: Call) -> float:
        """Return the error that quantization may give a module's weights."""
        return max(map(_rounding, self.port.weights(call.module).values()), default=0)

    def _close(
        self, got: np.ndarray, right: np.ndarray, like: Weight, exactly: bool = False
    ) -> bool:
        room = self.tolerance / 4 if exactly else self.tolerance
        return relations.gap(got, right) <= room + _rounding(like)

    def _describe(
        self, name: str, got: np.ndarray, right: np.ndarray, like: Weight, path: str
    ) -> Cause:
        if not np.isfinite(got).all() and np.isfinite(right).all():
            return Cause("not-finite", name, port=like.dtype)
        if got.size > 1 and got.min() == got.max() and got.flat[0] in (0, 1):
            return Cause("unloaded", name, port=number(float(got.flat[0])))
        for kind, changed in _rearranged(right):
            if self._close(got, changed, like):
                return Cause(kind, name)
        offset, factor = float(np.mean(got - right)), relations.factor(got, right)
        if got.size > 2 and self._close(got, right + offset, like) and abs(offset) > 0.01:
            return Cause("offset", name, port=f"{offset:+.3g}")
        if got.size > 2 and self._close(got, right * factor, like) and abs(factor - 1) > 0.01:
            return Cause("scaled", name, port=f"{factor:.4g}")
        for dtype in ("float16", "bfloat16"):
            rounded = mx.array(np.array(right, np.float32, order="C")).astype(getattr(mx, dtype))
            if np.array_equal(got, array_to_numpy(rounded)):
                return Cause("rounded", name, port=dtype)
        for _, module, other in self.fingerprints.alike(got, self.reference.modules)[:1]:
            data = self.reference.weights(self.reference.modules[module])[other].read()
            if (module, other) != (path, name) and any(
                self._close(got, x, like) for x in _layouts(data, got.shape)
            ):
                return Cause("misplaced", name, reference=f"{module}.{other}".lstrip("."))
        if not like.bits and relations.is_reordered(got, right):
            return Cause("reordered", name)
        if _is_initial(got) and abs(factor) * np.std(right) < 0.5 * np.std(got):
            return Cause("unloaded", name)
        return Cause("different", name, port=f"{100 * relations.gap(got, right):.3g}%")


def _rounding(weight: Weight) -> float:
    return 2.5 * 2.0**-weight.bits if weight.bits else 0


def _trial(call: Call, weights: dict[str, np.ndarray], causes: Callable[[], list[Cause]]) -> Trial:
    def edit() -> None:
        for name, data in weights.items():
            set_weight(call.module, name, data)

    return Trial(call, causes, edit)


def _sources(own: dict[str, Weight], theirs: dict[str, Weight]) -> dict[str, str]:
    """Return the reference's name for each weight: the same, or else the next of the same size."""
    found: dict[str, str] = {}
    for name in sorted(own, key=lambda name: name not in theirs):
        free = [x for x in theirs if x == name or (x not in own and x not in found.values())]
        for other in sorted(free, key=lambda other: other != name):
            if math.prod(theirs[other].shape) == math.prod(own[name].shape):
                found.setdefault(name, other)
    return found


def _layouts(data: np.ndarray, shape: Shape) -> list[np.ndarray]:
    """Return an array with its axes in each order that gives `shape`, the usual orders first."""
    axes = tuple(range(data.ndim))
    # PyTorch has a convolution's input channels second, and a transposed one's first.
    usual = [(0, *axes[2:], 1), (*axes[1:], 0)] if data.ndim > 2 else []
    orders = dict.fromkeys([*usual, *itertools.permutations(axes)])
    fitting = [x for order in orders if (x := data.transpose(order)).shape == shape]
    return fitting or [data.reshape(shape)]


def _rearranged(right: np.ndarray) -> Iterator[tuple[CauseKind, np.ndarray]]:
    for order in list(itertools.permutations(range(right.ndim)))[1:]:
        moved = right.transpose(order)
        is_swap = moved.shape == right.shape and (right.ndim < 3 or order[0] == 0)
        yield "transposed" if is_swap else "reshaped", moved.reshape(right.shape)
    if right.ndim > 2:
        yield "flipped", np.flip(right, tuple(range(1, right.ndim - 1)))


def _is_initial(data: np.ndarray) -> bool:
    """Return whether values are spread as MLX's layers draw theirs, around 0."""
    spread, centred = (
        float(np.std(data)),
        abs(np.mean(data)) < 4 * np.std(data) / math.sqrt(data.size),
    )
    if data.ndim < 2:  # a bias is uniform, within a bound that its shape does not tell
        return bool(centred and np.abs(data).max() < min(2.2 * spread, 1))
    bound = 1 / math.sqrt(math.prod(data.shape[1:]))
    bounds = bound, 1 / math.sqrt(data.shape[-1])
    return bool(centred) and any(
        abs(spread / x - 1) < 0.15 for b in bounds for x in (b / 3**0.5, b)
    )

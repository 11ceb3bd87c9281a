"""What exact arithmetic gives for the last ops before an operand: numpy, in float64.

A GPU has no float64, and some versions of MLX compute `exp` in float32 whatever the dtype. An op
that is not known here, or lies too far back, keeps the values of the replay. So does each boolean,
so that both computations take the same branches.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan import compat
from mlxnan.checks import masks
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.core import budget
from mlxnan.graph import ops, trees
from mlxnan.replay import limits
from mlxnan.upstream.tensors import Elements, Sample, Tensor, as_float64

_MOST_OPS = 96
_MOST_SAMPLES = 4096
_MOST_ELEMENTS = 1 << 27
_BYTES_AN_ELEMENT = 64  # 8, and room for numpy's temporaries and for the program
_NOISE = 1e-13  # of float64, as a share of the terms of a sum
_LAST_BITS = 4e-15  # the same for one op that adds many terms
_TINY, _UNDER_ONE = 1e-300, 1 - 1e-12  # for ops that never reach 0 or 1, but do in float64


def _sum(*terms: Any) -> np.ndarray:
    total = sum(terms)
    return np.where(np.abs(total) < _NOISE * np.abs(terms[0]), 0, total)


def _exp(x: np.ndarray) -> Any:
    return np.where(np.isfinite(x), np.maximum(np.exp(x), _TINY), np.exp(x))


def _softmax(x: np.ndarray, axis: Any = None, **_: Any) -> Any:
    weights = _exp(x - x.max(axis, keepdims=True))
    has_others = np.count_nonzero(weights, axis, keepdims=True) > 1
    shares = weights / weights.sum(axis, keepdims=True)
    return np.where(has_others, np.minimum(shares, _UNDER_ONE), shares)


def _logsumexp(x: np.ndarray, axis: Any = None, keepdims: bool = False) -> np.ndarray:
    top = x.max(axis, keepdims=True)
    total = np.log(np.exp(x - top).sum(axis, keepdims=True)) + top
    return np.asarray(total if keepdims else total.squeeze(axis))


def _prod(x: np.ndarray, axis: Any = None, keepdims: bool = False) -> np.ndarray:
    product = x.prod(axis, keepdims=keepdims)
    return np.where((product == 0) & x.all(axis, keepdims=keepdims), _TINY, product)


def _divide_integers(a: Any, b: Any) -> Any:
    return np.floor(a / b) if compat.integer_division_floors() else np.trunc(a / b)


def _reduction(function: Any) -> Callable[..., Any]:
    def reduce(
        x: np.ndarray, axis: Any = None, keepdims: bool = False, *rest: Any, **more: Any
    ) -> Any:
        more |= dict(zip(("ddof",), rest, strict=False))
        return function(
            x, tuple(axis) if isinstance(axis, list) else axis, keepdims=keepdims, **more
        )

    return reduce


def _running(function: Any) -> Callable[..., Any]:
    return lambda x, axis=None: function(x, axis)


_AS_IN_NUMPY = """
    abs arccos arccosh arcsin arcsinh arctan arctan2 arctanh cos cosh divide expm1 log log10 log1p
    log2 logaddexp maximum minimum multiply negative power reciprocal sin sinh sqrt square tan
    where matmul inner outer
"""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{name: _reduction(getattr(np, name)) for name in ["sum", "mean", "var", "std", "max", "min"]},
    **{name: _running(getattr(np, name)) for name in ("cumsum", "cumprod")},
    "add": _sum,
    "subtract": lambda a, b: _sum(a, -b),
    "clip": lambda x, a_min, a_max: np.clip(x, a_min, a_max),
    "floor_divide": _divide_integers,
    "exp": _exp,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.clip(1 / (1 + np.exp(-x)), _TINY, _UNDER_ONE),
    "tanh": lambda x: np.clip(np.tanh(x), -_UNDER_ONE, _UNDER_ONE),
    "erf": lambda x: np.clip(np.vectorize(math.erf)(x), -_UNDER_ONE, _UNDER_ONE),
    "softmax": _softmax,
    "logsumexp": _logsumexp,
    "prod": _prod,
    "addmm": lambda c, a, b, alpha=1.0, beta=1.0: alpha * (a @ b) + beta * c,
    "einsum": np.einsum,
    "linalg.norm": np.linalg.norm,
    "linalg.eigvalsh": np.linalg.eigvalsh,
    "linalg.eigh": np.linalg.eigvalsh,
}
_ADD_TERMS = ("sum", "mean", "cumsum", "matmul", "inner", "addmm", "einsum")


def _is_known(tensor: Tensor) -> bool:
    if (
        tensor.node is None
        or not tensor.operands
        or tensor.layout.dtype in (mx.bool_, mx.complex64)
    ):
        return False
    if math.prod(tensor.shape[: tensor.tap.batch]) > _MOST_SAMPLES or not tensor.layout.size:
        return False
    if any(x.layout.dtype == mx.complex64 for x in tensor.operands):
        return False
    if tensor.name == "floor_divide" and masks.is_float(tensor.layout):  # a branch, like a boolean
        return False
    is_listed = tensor.name in (*_FUNCTIONS, *ops.PURE_CASTS) and not tensor.tap.position
    return tensor.is_move or is_listed


def compute(tensor: Tensor, operands: list[np.ndarray]) -> np.ndarray:
    """Return what a tensor's op gives in float64 for these operands, or else its real values."""
    with suppressed(IndexError, np.linalg.LinAlgError, *REFUSALS):
        if _is_known(tensor):
            parts = [_of_sample(tensor, sample, operands) for sample in tensor.samples()]
            return np.stack(parts).astype(np.float64).reshape(tensor.shape)
    return as_float64(tensor.array)


def _of_sample(tensor: Tensor, sample: Sample, operands: list[np.ndarray]) -> np.ndarray:
    assert tensor.node is not None
    pairs = zip(tensor.operands, operands, strict=True)
    given = [values[tensor.sample_of(operand, sample)] for operand, values in pairs]
    if tensor.is_move:
        labels, ranges = tensor.labels(sample)
        moved, is_moved = np.empty(labels.size), np.zeros(labels.size, bool)
        for n, own in ranges.items():
            here = (own.start <= labels) & (labels < own.stop)
            moved[here] = np.reshape(given[n], -1)[labels[here] - own.start]
            is_moved |= here
        if not is_moved.all():  # the op writes values of its own, as `pad` does
            moved[~is_moved] = as_float64(tensor.array[sample]).reshape(-1)[~is_moved]
        return moved
    if tensor.name in ops.PURE_CASTS:
        return np.asarray(given[0] if masks.is_float(tensor.layout) else np.trunc(given[0]))
    values = _call(tensor, given)
    is_noise = (values != 0) & (np.abs(values) < _noise(tensor, given, values))
    if not is_noise.any():
        return values
    # A tiny value that the real op gives too is no noise, as on the diagonal of a matrix.
    real = as_float64(tensor.array[sample]).reshape(values.shape)
    return np.where(is_noise & (np.abs(real - values) > 0.5 * np.abs(values)), 0, values)


def _noise(tensor: Tensor, given: list[np.ndarray], values: np.ndarray) -> Any:
    """Return how much float64's own rounding may leave of values that are exactly 0."""
    if not masks.is_float(tensor.layout):
        return 0
    if tensor.name in _ADD_TERMS:
        return _LAST_BITS * np.abs(_call(tensor, [np.abs(x) for x in given]))
    if tensor.name.startswith("linalg.eig"):
        return _LAST_BITS * np.abs(values).max(-1, keepdims=True)
    if tensor.name in ("std", "var"):
        return (_LAST_BITS * np.abs(given[0]).max()) ** (2 if tensor.name == "var" else 1)
    return 0


def _call(tensor: Tensor, given: list[np.ndarray]) -> np.ndarray:
    assert tensor.node is not None
    args, kwargs = trees.fill(tensor.node.template, given)
    kwargs.pop("stream", None)
    in_order = args[::-1] if ops.is_reflected(tensor.node) else args
    return np.asarray(_FUNCTIONS[tensor.name](*in_order, **kwargs))


class Exact:
    """The exact values of some tensors, and of the nearest ones behind them that fit in memory."""

    def __init__(self, wanted: list[Tensor]) -> None:
        self._values: dict[Tensor, np.ndarray] = {}
        self._computed: set[Tensor] = set()
        self._room = min(_MOST_ELEMENTS, limits.free_memory() / _BYTES_AN_ELEMENT)
        left, queue = self._room, deque(wanted)
        while queue and len(self._computed) < _MOST_OPS:
            tensor = _original(queue.popleft())
            size = sum(x.layout.size for x in (tensor, *tensor.operands))
            if tensor not in self._computed and _is_known(tensor) and size <= left:
                self._computed.add(tensor)
                left -= size
                queue += tensor.operands
        self.size = self._room - left  # the elements that the ops read and write
        operands = {_original(x) for tensor in self._computed for x in tensor.operands}
        self._starts = {x for x in operands - self._computed if x.input is None}

    def knows(self, tensor: Tensor) -> bool:
        """Return whether a tensor's op is one of those that are computed again."""
        return tensor in self._computed

    @property
    def has_integers(self) -> bool:
        """Whether one of those ops computes or casts to integers, which may wrap around."""
        return any(not masks.is_float(x.layout) and not x.is_move for x in self._computed)

    def follows_a_difference(self, tensor: Tensor) -> bool:
        """Return whether element-wise ops and moves alone lead from a subtraction to a tensor."""
        queue, left = [tensor], set(self._computed)
        while queue:
            if (each := _original(queue.pop())) in left and (each.is_elementwise or each.is_move):
                if each.name == "subtract":
                    return True
                left.remove(each)
                queue += each.operands
        return False

    def of(self, tensor: Tensor) -> np.ndarray:
        """Return the exact values of a whole tensor."""
        if tensor.copied:
            return self.of(tensor.copied[0]).transpose(tensor.copied[1])
        if tensor not in self._values:
            budget.check()
            if tensor.layout.size > self._room:
                raise limits.TooLarge("An array is too large to compute in float64.")
            if self.knows(tensor):
                self._read_starts()
                self._values[tensor] = compute(tensor, list(map(self.of, tensor.operands)))
            else:
                self._values[tensor] = _as_given(tensor)
        return self._values[tensor]

    def _read_starts(self) -> None:
        """Read the tensors that the ops start from, in one replay if they were not kept."""
        starts, self._starts = self._starts, set()
        for run in {tensor.run for tensor in starts}:
            for piece in run.tapped.values.stream(x.number for x in starts if x.run is run):
                self._values |= {Tensor(run, i): as_float64(x) for i, x in piece.items()}

    def at(self, elements: Elements) -> np.ndarray:
        """Return the exact values of some elements."""
        return np.asarray(self.of(elements.tensor).flat[elements.flat])


def _original(tensor: Tensor) -> Tensor:
    while tensor.copied:
        tensor = tensor.copied[0]
    return tensor


def _as_given(tensor: Tensor) -> np.ndarray:
    """Return a tensor's values, and for data the numbers that the program made it from."""
    with suppressed(*REFUSALS):
        if tensor.input and tensor.input.literal is not None and masks.is_float(tensor.layout):
            return np.array(tensor.input.literal, np.float64).reshape(tensor.shape)
    return as_float64(tensor.array)

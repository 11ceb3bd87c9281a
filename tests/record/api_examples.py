"""One or more example calls for each name in MLX's API that makes an array.

An example is source text. Its last statement is an expression, which is its result.
"""

import mlx.core as mx
import numpy as np

_rng = np.random.default_rng(0)
_DATA = {
    "x": _rng.uniform(0.1, 0.9, (4, 4)).astype(np.float32),
    "y": _rng.uniform(1.1, 1.9, (4, 4)).astype(np.float32),
    "v": np.array([0.5, 1.5, 2.5, 3.5], np.float32),
    "w": _rng.normal(size=(64, 64)).astype(np.float32),
    "z": (_rng.normal(size=(4, 4)) + 1j).astype(np.complex64),
    "spd": (np.eye(4) * 3 + 0.5).astype(np.float32),  # symmetric and positive definite
    "n": _rng.integers(1, 6, (4, 4)).astype(np.int32),
    "m": _rng.integers(1, 4, (4, 4)).astype(np.int32),
    "i": np.array([2, 0, 3, 1], np.uint32),
    "b": _rng.uniform(size=(4, 4)) > 0.5,
    "k": np.array([3, 7], np.uint32),
}


def run(source):
    """Run an example on new arrays, from a fixed random state."""
    mx.random.seed(5)
    scope = {"mx": mx, "np": np}
    scope |= {name: mx.array(data) for name, data in _DATA.items()}
    statements, _, result = source.rpartition("; ")
    exec(statements, scope)
    return eval(result, scope)


_REDUCTIONS = """all any argmax argmin cummax cummin cumprod cumsum logcumsumexp logsumexp max mean
    min prod std sum var"""
_ALSO_METHODS = "abs cos diag diagonal exp flatten log log10 log1p log2 reciprocal rsqrt sin sqrt"
_AFFINE = "*mx.quantize(w)"

# The arguments, and the functions that take them.
_FUNCTIONS = {
    "x": f"""{_ALSO_METHODS} acos arccos arcsin arcsinh arctan arctanh argsort asarray asin asinh
        atan atanh atleast_1d atleast_2d atleast_3d ceil contiguous cosh count_nonzero degrees diff
        empty_like erf erfinv expm1 flip floor hadamard_transform isfinite isinf isnan isneginf
        isposinf matrix_norm matrix_transpose median minmax negative ones_like permute_dims
        positive radians sigmoid sign sinh softmax sort square stop_gradient tan tanh to_fp8 trace
        transpose tril triu trunc unstack zeros_like linalg.norm linalg.svd fft.fft fft.fft2
        fft.fftn fft.fftshift fft.ifftshift fft.rfft fft.rfft2 fft.rfftn random.bernoulli
        random.categorical random.permutation""",
    "y": "acosh arccosh",
    "z": """conj conjugate imag real fft.ifft fft.ifft2 fft.ifftn fft.irfft fft.irfft2
        fft.irfftn""",
    "n": "bitwise_invert",
    "b": "logical_not",
    "spd": """linalg.cholesky linalg.cholesky_inv linalg.det linalg.eig linalg.eigh linalg.eigvals
        linalg.eigvalsh linalg.inv linalg.lu linalg.lu_factor linalg.pinv linalg.qr linalg.slogdet
        linalg.tri_inv""",
    "spd, x": "linalg.solve linalg.solve_triangular",
    "x, axis=1": f"{_REDUCTIONS} cumulative_prod cumulative_sum",
    "x, y": """add allclose arctan2 array_equal atan2 broadcast_arrays depends divide divmod equal
        floor_divide greater greater_equal inner isclose kron less less_equal logaddexp matmul
        maximum minimum multiply not_equal outer pow power remainder subtract tensordot vecdot
        random.truncated_normal""",
    "n, m": """bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor left_shift
        right_shift""",
    "b, x > 0.5": "logical_and logical_or logical_xor",
    "x, 2": "argpartition expand_dims pad partition repeat roll round split tile topk",
    "x, 0, 1": "moveaxis swapaxes",
    "[x, y]": "concat concatenate stack",
    "5": "arange bartlett blackman eye hamming hanning identity fft.fftfreq fft.rfftfreq",
    "7": "random.key",
    "(2, 3)": "empty ones zeros random.gumbel random.laplace random.normal",
    "0, 9, (2, 3)": "random.randint random.uniform",
    "v, v": "convolve meshgrid searchsorted",
    "x, mx.int32": "astype view",
    "x[None], y[None]": "conv1d conv_general conv_transpose1d",
    "x[None, None], y[None, None]": "conv2d conv_transpose2d",
    "x[None, None, None], y[None, None, None]": "conv3d conv_transpose3d",
    "x, y, x, alpha=0.5": "addmm",
    "x, (2, 2), (1, 2), 1": "as_strided",
    "w, w, 32, b[:2, :2]": "block_masked_mm",
    "v, (3, 4)": "broadcast_to",
    "x, 0.3, y - 1": "clip",
    _AFFINE: "dequantize",
    "'ij,kj->ik', x, y": "einsum",
    "mx.to_fp8(x)": "from_fp8",
    "(4, 4), v": "full",
    "x, 2.5": "full_like",
    "mx.stack([x, y]), mx.stack([y, x]), i % 2, i // 2": "gather_mm",
    "w[None], *mx.quantize(w[None]), rhs_indices=i * 0": "gather_qmm",
    "w[None, :1], *mx.quantize(w[None], mode='nvfp4'), rhs_indices=i * 0": "gather_qqmm",
    "0, 1, 5": "linspace",
    "mx.log(x - 0.5), nan=2.0": "nan_to_num",
    "x, i[None], v[None], 0": "put_along_axis",
    "w[:1], *mx.quantize(w, mode='nvfp4')": "qqmm",
    "w, 32, 8": "quantize",
    f"w, {_AFFINE}": "quantized_matmul",
    "x, (2, 8)": "reshape",
    "x, y, mx.array([[0, 2], [2, 4]], mx.uint32)": "segmented_mm",
    "x, i[:1], (0,), (2, 4)": "slice",
    "x, y[:2], i[:1], (0,)": "slice_update",
    "x[None]": "squeeze",
    "x, i, 1": "take",
    "x, i[None], 1": "take_along_axis",
    "3, 4, 1": "tri",
    "x, 1, (2, 2)": "unflatten",
    "n, 5, return_counts=True": "unique",
    "b, x, 0.5": "where",
    "x, i": "fast.cross_entropy",
    "*[x[None, :, None]] * 3, *[v[None, :, None]] * 2": "fast.gated_delta_update",
    "x, v, None, 1e-5": "fast.layer_norm",
    "x, v, 1e-5": "fast.rms_norm",
    "x[None], 4, traditional=False, base=10.0, scale=1.0, offset=n[0, 0]": "fast.rope",
    "*[x[None, None]] * 3, scale=0.5, mask='causal'": "fast.scaled_dot_product_attention",
    "w[0], 8": "fft.stft",
    "mx.fft.stft(w[0], 8)": "fft.istft",
    "x[:, :3], y[:, :3]": "linalg.cross",
    "k, 3": "random.split",
    "v, spd, (2,)": "random.multivariate_normal",
}

_METHODS = {
    "x.{}()": f"{_ALSO_METHODS} square transpose __abs__ __copy__ __neg__ __pos__",
    "x.{}(axis=1)": _REDUCTIONS,
    "x.{}(2)": "round split",
    "x.{}(0, 1)": "moveaxis swapaxes",
    "x.{}(mx.int32)": "astype view",
    "x.{}(2, 8)": "reshape",
    "x[None].{}()": "squeeze",
    "z.{}()": "conj",
    "z.{}": "T mT imag real",
    "x.{}(y)": "__div__ __rdiv__",  # of Python 2, so no operator leads to them
}

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_ARITHMETIC |= {"pow": "**"}
_BITWISE = {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

_INDICES = [
    *("1", "-1", "1, 2", "1:3", "::-2", "..., 1", "None, 1:", ":, None", "()", "..."),
    *("i", "i, i", "i[:, None], i", "1:, i", "i[0]", "[0, 2]", "[0, 2], [1, 3]", "np.int64(1)"),
]

_DRAWS = [
    "uniform(x, y, (4, 4), mx.float32{})",
    "normal((3,), mx.float16, 1.0, v[:3]{})",
    "gumbel((3,), mx.bfloat16{})",
    "categorical(x, -1, None, 3{})",
    "permutation(7, 0{})",
]


def _operators():
    for name, sign in (_ARITHMETIC | _COMPARISONS | _BITWISE | {"matmul": "@"}).items():
        left, right = "nm" if name in _BITWISE else "xy"
        yield f"array.__{name}__", f"{left} {sign} {right}"
        if name not in _COMPARISONS:  # an alias changes with its array, and a copy does not
            update = f"alias, copy = {left}, mx.array({left}); {left} {sign}= {right}; alias, copy"
            yield f"array.__i{name}__", update
        if name in _ARITHMETIC:
            yield f"array.__r{name}__", f"2.5 {sign} x"
    yield "array.__invert__", "~n"


def _indexing():
    for index in _INDICES:
        yield "array.__getitem__", f"x[{index}]"
        yield "array.__setitem__", f"before = x * 1; x[{index}] = y[{index}]; before, x"
    for update in ("x[b] = 2.0", "x[1:, i] += 1", "x[0] = x[1]"):
        yield "array.__setitem__", f"{update}; x"
    for name in ("add", "divide", "maximum", "minimum", "multiply", "subtract"):
        # A GPU applies the updates of one element in no fixed order, which changes a sum's bits.
        index = "i // 2" if name in ("maximum", "minimum") else "i"
        yield f"array.at.{name}", f"x.at[{index}].{name}(y)"
    yield "array.at.add", "at = x.at[1:, 0]; x += 1; at.add(2.0), at.add(value=v[1:])"
    yield "array.__iter__", "first, *rest = x; first, rest"


def _draws():
    for call in _DRAWS:
        for key in ("", ", k", ", key=k", ", None", ", key=None", ", None, mx.cpu", ", None, None"):
            draw = f"mx.random.{call.format(key)}"
            yield f"random.{call.partition('(')[0]}", f"{draw}, {draw}, mx.random.uniform()"


def _odd_operands():
    yield "array", "mx.array([x, y * 2], mx.bfloat16)"
    yield "array", "mx.array([[v[0], 1.0], [2.0, v[1]]])"
    yield "array", "mx.array([1.0, 7e4], mx.float16)"
    yield "add", "data = np.ones(4, np.float32); total = mx.add(x, data); data[0] = 5; total"
    yield "concatenate", "parts = [x, y]; whole = mx.concatenate(parts); parts.pop(); whole"
    yield "exp", "mx.exp(x, stream=mx.new_stream(mx.cpu))"
    yield "exp", "mx.exp(x.astype(mx.float64, stream=mx.cpu), stream=mx.cpu)"
    yield "zeros", "mx.zeros((n[0, 0], 2))"
    yield "array.__mul__", "x * np.float32(2), x * 1j, x * True"
    yield "array.__iadd__", "x += x; x += x; x"


def _transforms():
    for name in ("vjp", "jvp"):
        yield name, f"mx.{name}(lambda a: mx.sin(a) * 2, [x], [y])"
    yield "vjp", "mx.vjp(cotangents=[y], primals=[x], fun=mx.sin)"
    yield "grad", "mx.grad(lambda a, b: (a * b).sum(), argnames='b')(x, b=y)"
    yield "value_and_grad", "mx.value_and_grad(mx.sum)(x)"
    yield "vmap", "mx.vmap(mx.add, (1, None))(x, v)"
    yield "checkpoint", "mx.grad(mx.checkpoint(lambda a: mx.exp(a).sum()))(x)"


def _examples():
    for arguments, names in _FUNCTIONS.items():
        yield from ((name, f"mx.{name}({arguments})") for name in names.split())
    for call, names in _METHODS.items():
        yield from ((f"array.{name}", call.format(name)) for name in names.split())
    for more in (_operators, _indexing, _draws, _odd_operands, _transforms):
        yield from more()


# The op that must be in the record, and the source.
EXAMPLES = list(_examples())

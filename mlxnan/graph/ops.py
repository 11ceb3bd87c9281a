"""All that mlxnan knows about particular ops.

The search for the origin uses none of it. It serves the wording, the choice of fixes to try, and
the two alarm rules that name ops: moved data, and the logarithm of zero.
"""

import math
from dataclasses import dataclass

from mlxnan.graph.nodes import Node


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Python's name for an operator: MLX's name for the op, and its symbol.
_OPERATORS = {
    "add": ("add", "+"),
    "sub": ("subtract", "-"),
    "mul": ("multiply", "*"),
    "truediv": ("divide", "/"),
    "floordiv": ("floor_divide", "//"),
    "mod": ("remainder", "%"),
    "pow": ("power", "**"),
    "matmul": ("matmul", "@"),
}
SYMBOLS = dict(_OPERATORS.values())
_ALIASES = {
    **{"neg": "negative", "pos": "positive", "T": "transpose", "mT": "transpose"},
    **{"pow": "power", "acos": "arccos", "asin": "arcsin", "acosh": "arccosh", "atanh": "arctanh"},
}

ELEMENTWISE = _names("""
    abs add arccos arccosh arcsin arcsinh arctan arctan2 arctanh asinh astype atan atan2 ceil clip
    cos cosh degrees divide divmod erf erfinv exp expm1 floor floor_divide log log10 log1p log2
    logaddexp maximum minimum multiply negative power radians reciprocal remainder round rsqrt
    sigmoid sign sin sinh sqrt square subtract tan tanh where array asarray
""")

# These only place, reshape or cast values.
MOVES = _names("""
    array asarray as_strided astype atleast_1d atleast_2d atleast_3d broadcast_arrays broadcast_to
    concat concatenate contiguous copy depends diag diagonal expand_dims flatten flip from_dlpack
    full full_like getitem iter matrix_transpose meshgrid moveaxis pad permute_dims positive
    put_along_axis repeat reshape roll setitem slice slice_update split squeeze stack stop_gradient
    swapaxes take take_along_axis tile transpose tril triu unflatten unstack view
""")

# Beside the element-wise ones, these are safe to run in float64 on every version's CPU.
HAVE_FLOAT64 = _names("""
    addmm cumprod cumsum inner linalg.norm logsumexp matmul max mean min outer prod softmax std
    sum var
""")

# Their -inf is the logarithm of zero.
LOGARITHMS = _names("""
    log log2 log10 log1p logcumsumexp logsumexp linalg.slogdet random.gumbel random.laplace
""")

# They may compute in their operands' dtype, though they return float32.
WIDEN_THEIR_RESULT = _names("fast.cross_entropy")

# Their Inf is the value that an empty maximum or minimum starts from.
RUNNING_BESTS = _names("cummax cummin")


@dataclass(frozen=True)
class Domain:
    """Where an op and its slope are finite: strictly between the bounds, or anywhere but at 0."""

    needs: str
    low: float = -math.inf
    high: float = math.inf
    operand: int = 0
    only_not_zero: bool = False

    def holds(self, value: float) -> bool:
        return value != 0 if self.only_not_zero else self.low < value < self.high


_POSITIVE = Domain("a positive number", low=0)
_UNIT = Domain("a number between -1 and 1", low=-1, high=1)
_DIVISOR = Domain("a divisor other than 0", operand=1, only_not_zero=True)
DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10", "rsqrt"), _POSITIVE),
    "sqrt": Domain("a number that is not negative", low=0),
    **dict.fromkeys(("arccos", "arcsin", "arctanh", "erfinv"), _UNIT),
    **dict.fromkeys(("divide", "floor_divide", "remainder"), _DIVISOR),
    "power": Domain("a positive base", low=0),
    "log1p": Domain("a number above -1", low=-1),
    "arccosh": Domain("a number above 1", low=1),
    "reciprocal": Domain("a number other than 0", only_not_zero=True),
}


def display_name(node: Node) -> str:
    """The op as users know it: `a / b`, `a /= b` and `mx.divide` are all "divide"."""
    if "function" in node.options:
        return str(node.options["name"])
    short = node.op.removeprefix("array.").removeprefix("collective.").strip("_")
    operator = short[1:] if _is_variant(node, "ri") else short
    return _OPERATORS[operator][0] if operator in _OPERATORS else _ALIASES.get(short, short)


def is_reflected(node: Node) -> bool:
    """Are its two operands in the opposite order, as in `1 / x`?"""
    return _is_variant(node, "r")


def _is_variant(node: Node, prefixes: str) -> bool:
    short = node.op.removeprefix("array.__").removesuffix("__")
    return short[0] in prefixes and short[1:] in _OPERATORS


IN_PLACE = frozenset(
    f"array.__{name}__"
    for name in (
        *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "imatmul"),
        *("ipow", "iand", "ior", "ixor", "ilshift", "irshift"),
    )
)

# Nodes whose body runs as ordinary code: a compiled call, and a transform that raised.
INLINE = frozenset({"compile", "call"})


DIFFERENTIATE = ("grad", "value_and_grad", "vjp", "jvp")


# Their second operand is a matrix, or a stack of them, that every row of the first goes through.
PRODUCTS = frozenset({"matmul", "addmm", "quantized_matmul", "gather_mm", "gather_qmm"})
ROUTED = frozenset({"gather_mm", "gather_qmm"})
LOOKUPS = frozenset({"getitem", "take"})


ADD_AN_EPSILON = ("add", "maximum", "clip")

GRADS = ("grad", "value_and_grad")


SAMPLER = "random.categorical"
ATTENTION = "fast.scaled_dot_product_attention"
QUANTIZERS = ("quantize", "to_fp8")
# With an integer output, these cast their operands.
CASTS = ("astype", "array", "asarray", "full", "full_like", "slice_update")


POSITIONS = ("argmax", "argmin", "argsort", "argpartition", "random.categorical")
# Each value that these give is a value of their first operand.
SELECTIONS = frozenset(
    """astype atleast_1d atleast_2d broadcast_to contiguous copy expand_dims flatten flip getitem
    iter max min moveaxis partition repeat reshape roll sort split squeeze stop_gradient swapaxes
    take take_along_axis tile topk transpose unflatten""".split()  # noqa: SIM905
)
JOINS = ("concat", "concatenate", "stack", "array")

# These take only a shape and a dtype from their first operand.
READ_ONLY_A_SHAPE = frozenset({"zeros_like", "ones_like", "empty_like", "full_like"})


GATHERS = ("getitem", "take", "take_along_axis")
MASKING = ("multiply", "and", "iand", "logical_and", "bitwise_and")

WRITE_A_CONSTANT = ("where", "setitem", "pad", "put_along_axis", "nan_to_num")
WRITE_A_FLOOR = (
    "add",
    "subtract",
    "maximum",
    "clip",
)  # these write a mask with a negative number only

DIFFER_UNDER_GRAD = frozenset({"fast.scaled_dot_product_attention"})

HIDE_MLX_OPS = ("import_function", "transform", "custom_function")

REVERSE_MODE = ("grad", "value_and_grad", "vjp")


TRANSPOSES = frozenset({"transpose", "swapaxes", "moveaxis", "matrix_transpose", "permute_dims"})
RESHAPES = frozenset({"reshape", "flatten", "unflatten"})


# What makes the positions, segments and experts that are looked up in tables too.
MAKE_NO_TOKENS = frozenset({"arange", "add", "zeros", "zeros_like", "argpartition", "argsort"})

MAKE_KEYS = ("random.key", "random.split", "random.next_key")

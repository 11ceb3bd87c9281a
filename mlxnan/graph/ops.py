"""The one table of facts about particular ops.

The origin search uses none of it, because it asks each op by running it. The table serves the
wording, the choice of fixes, the checks for silent faults, and the alarm rules that name ops.
"""

import math
from dataclasses import dataclass

from mlxnan.graph.nodes import Node


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Transforms and other special calls, by `Node.op`.

GRADS = ("grad", "value_and_grad")  # differentiate a loss
REVERSE_MODE = (*GRADS, "vjp")  # have a backward pass
DIFFERENTIATE = (*REVERSE_MODE, "jvp")  # take a derivative of any kind
INLINE = _names("compile call")  # run their body as it is; "call" is a transform that raised
HIDE_MLX_OPS = _names("import_function transform custom_function")  # as names of opaque calls
MAKE_KEYS = _names("random.key random.split random.next_key")  # random, but draw no value
SAMPLER = "random.categorical"
ATTENTION = "fast.scaled_dot_product_attention"
DIFFER_UNDER_GRAD = frozenset({ATTENTION})  # on a GPU, run another kernel when differentiated
READ_ONLY_A_SHAPE = _names("zeros_like ones_like empty_like full_like")  # of their first operand
# These change their first operand.
_UPDATES = _names("add sub mul truediv floordiv mod matmul pow and or xor lshift rshift")
IN_PLACE = frozenset({"array.__setitem__", *(f"array.__i{name}__" for name in _UPDATES)})

# Ops that move or choose values. From here on, ops go by `display_name`.

# These only place, reshape or cast values.
MOVES = _names("""
    array asarray as_strided astype atleast_1d atleast_2d atleast_3d broadcast_arrays broadcast_to
    concat concatenate contiguous copy depends diag diagonal expand_dims flatten flip from_dlpack
    full full_like getitem iter matrix_transpose meshgrid moveaxis pad permute_dims positive
    put_along_axis repeat reshape roll setitem slice slice_update split squeeze stack stop_gradient
    swapaxes take take_along_axis tile transpose tril triu unflatten unstack view
""")
# Each value that these give is a value of their first operand.
SELECTIONS = _names("""
    astype atleast_1d atleast_2d broadcast_to contiguous copy expand_dims flatten flip getitem
    iter max min moveaxis partition repeat reshape roll sort split squeeze stop_gradient swapaxes
    take take_along_axis tile topk transpose unflatten
""")
TRANSPOSES = _names("transpose swapaxes moveaxis matrix_transpose permute_dims")  # reorder axes
RESHAPES = _names("reshape flatten unflatten")  # keep the order of the elements
JOINS = _names("concat concatenate stack array")  # put several arrays into one
LOOKUPS = _names("getitem take")  # read rows of a table, as an embedding does
GATHERS = LOOKUPS | {"take_along_axis"}  # read only the elements that an index names
POSITIONS = _names("argmax argmin argsort argpartition") | {SAMPLER}  # give indices along an axis
# These make the positions, segments and experts that are looked up in tables, as tokens are.
MAKE_NO_TOKENS = _names("arange add zeros zeros_like argpartition argsort")
PURE_CASTS = _names("astype array asarray")  # change nothing but the dtype
CASTS = PURE_CASTS | _names("full full_like slice_update")  # cast to their output's dtype
QUANTIZERS = ("quantize", "to_fp8")  # pack floats into integers

# Arithmetic.

# Each element of their result comes from the same element of each operand.
ELEMENTWISE = _names("""
    abs add arccos arccosh arcsin arcsinh arctan arctan2 arctanh asinh astype atan atan2 ceil clip
    cos cosh degrees divide divmod erf erfinv exp expm1 floor floor_divide log log10 log1p log2
    logaddexp maximum minimum multiply negative power radians reciprocal remainder round rsqrt
    sigmoid sign sin sinh sqrt square subtract tan tanh where array asarray
""")
# These are element-wise too, and give booleans: the first of numbers, the second of booleans.
RELATIONS = _names(
    "eq ne lt le gt ge equal not_equal less less_equal greater greater_equal isclose"
)
LOGIC = _names("and iand or ior invert logical_and logical_or logical_not bitwise_and bitwise_or")
REDUCTIONS = _names("sum mean prod max min any all var std logsumexp count_nonzero")
AVERAGES = _names("mean var std")  # divide by the number of elements, less any `ddof`
# Their second operand is a matrix, or a stack of them, that every row of the first goes through.
PRODUCTS = _names("matmul addmm quantized_matmul gather_mm gather_qmm")
ROUTED = _names("gather_mm gather_qmm")  # products in which an index picks the matrix
# Beside the element-wise ones, these are safe to run in float64 on every version's CPU.
HAVE_FLOAT64 = _names("""
    addmm cumprod cumsum inner linalg.norm logsumexp matmul max mean min outer prod softmax std
    sum var
""")
WIDEN_THEIR_RESULT = _names("fast.cross_entropy")  # give float32, but may compute in less
ADD_AN_EPSILON = _names("add maximum clip")  # can keep a value away from 0

# Values that are finite but wrong.

PERIODIC = _names("sin cos tan")
LINEAR = PRODUCTS | GATHERS | _names("add divide einsum mean multiply subtract sum")
MAKE_POSITIONS = _names("""
    add arange array asarray astype divide full linspace multiply outer subtract
""")
MAY_WRAP = _names("""
    abs add astype at.add at.multiply at.subtract cumprod cumsum mean multiply negative outer power
    prod square subtract sum
""")
ON_BITS = _names("""
    and iand or ior xor ixor lshift ilshift rshift irshift bitwise_and bitwise_or bitwise_xor
    left_shift right_shift
""")
# The order of their output, or which of two writes to one place wins, is the device's choice.
IN_ANY_ORDER = _names("partition topk setitem put_along_axis")
CARRY_A_STATE = _names("astype clip copy divide maximum minimum multiply stop_gradient")
NEVER_ROUND = _names("abs ceil clip floor maximum minimum negative round sign where")

# Masks, and Inf that is meant.

# Their -inf is the logarithm of zero.
LOGARITHMS = _names("""
    log log2 log10 log1p logcumsumexp logsumexp linalg.slogdet random.gumbel random.laplace
""")
RUNNING_BESTS = _names("cummax cummin")  # start from an Inf
MASKING = _names("multiply and iand logical_and bitwise_and")  # give 0 where an operand is 0
WRITE_A_CONSTANT = _names("where setitem pad put_along_axis nan_to_num")  # store it as given
WRITE_A_FLOOR = _names("add subtract maximum clip")  # write a mask with a negative number only

# Ops that test or order values.

TESTS = _names("isnan isinf isfinite isposinf isneginf")
COMPARISONS = RELATIONS | {"allclose", "array_equal"}
SORTS = _names("sort argsort partition argpartition")  # put NaN last
SUMS = _names("sum mean var std cumsum linalg.norm")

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


def display_name(node: Node) -> str:
    """Return the op as users know it: `a / b`, `a /= b` and `mx.divide` are all "divide"."""
    if "function" in node.options:
        return str(node.options["name"])
    short = node.op.removeprefix("array.").removeprefix("collective.").strip("_")
    operator = short[1:] if _is_variant(node, "ri") else short
    return _OPERATORS[operator][0] if operator in _OPERATORS else _ALIASES.get(short, short)


def is_reflected(node: Node) -> bool:
    """Return whether an op's two operands are in the opposite order, as in `1 / x`."""
    return _is_variant(node, "r")


def _is_variant(node: Node, prefixes: str) -> bool:
    short = node.op.removeprefix("array.__").removesuffix("__")
    return short[0] in prefixes and short[1:] in _OPERATORS


@dataclass(frozen=True)
class Domain:
    """Where an op and its slope are finite: strictly between the bounds, or anywhere but at 0."""

    needs: str
    low: float = -math.inf
    high: float = math.inf
    operand: int = 0
    only_not_zero: bool = False

    def holds(self, value: float) -> bool:
        """Return whether a value of the operand is inside the domain."""
        return value != 0 if self.only_not_zero else self.low < value < self.high


CLOSED_DOMAINS = _names("sqrt arccos arcsin arccosh")  # have a value, if no slope, on the bound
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

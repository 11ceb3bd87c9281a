"""Writes a fix as the line to type, by changing the text of one call in the user's source."""

import ast
import builtins
import itertools
import math
import re
from typing import Any, NamedTuple

import mlx.core as mx

from mlxnan.containment import suppressed
from mlxnan.core.source import Frame
from mlxnan.graph import ops, trees
from mlxnan.graph.nodes import Node, Var
from mlxnan.graph.walk import Visit

_LOOSER_THAN_A_SUM = (ast.Compare, ast.BoolOp, ast.IfExp)
_BEFORE_A_COMMENT = re.compile(r"""((?:[^#'"]|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')*)#""")
_NEAR = range(-200, 200)  # the lines in which a new variable could clash with the program's


class Code(NamedTuple):
    """Text to type, and the line that it replaces, if it replaces one."""

    text: str
    frame: Frame | None = None


class Expression(NamedTuple):
    """The text of a call, and where in it each operand is."""

    text: str
    spans: list[tuple[int, int]]
    frame: Frame | None  # None for a stand-in, such as `mx.log(x)`
    to_cast: int | None = None  # the operand that is an array of numbers, where that is known

    def operand(self, position: int) -> str:
        """Return the text of an operand, in the order they are written."""
        return self.text[slice(*self.spans[position])] if position < len(self.spans) else "x"

    def with_operand(self, position: int, text: str) -> str:
        """Return the call with other text for an operand."""
        if position >= len(self.spans):
            return self.text
        start, end = self.spans[position]
        before, after = self.text[:start], self.text[end:]
        stands_alone = before.rstrip()[-1:] in ("(", ",") and after.lstrip()[:1] in (")", ",")
        is_number = text.lstrip("-").replace(".", "").isdigit() and "**" not in after[:4]
        return before + (text if stands_alone or is_number else grouped(text)) + after

    def in_line(self, text: str) -> Code:
        """Return the whole line, with `text` in place of the call."""
        if self.frame is None:
            return Code(text)
        line = self.frame.text()
        raw = (found[1] if (found := _BEFORE_A_COMMENT.match(line)) else line).encode()
        before, after = raw[: self.frame.column].decode(), raw[self.frame.end_column :].decode()
        rest = after.rstrip()
        is_alone = before.rstrip().endswith(("=", "(", ",", "return")) and rest[:1] in "),"
        return Code((before + (text if is_alone else grouped(text)) + rest).strip(), self.frame)


def grouped(text: str) -> str:
    """Return an expression, in parentheses unless it binds more tightly than any operator."""
    return f"({text})" if _parses_as(text, (ast.BinOp, ast.UnaryOp, *_LOOSER_THAN_A_SUM)) else text


def _parses_as(text: str, kinds: tuple[type[ast.expr], ...]) -> bool:
    with suppressed(SyntaxError, ValueError):
        return isinstance(ast.parse(text, mode="eval").body, kinds)
    return False


def as_dtype(text: str, dtype: str) -> str:
    """Return the text of a cast. A Python number needs none."""
    with suppressed(SyntaxError, ValueError):
        ast.literal_eval(text)
        return text
    return f"{grouped(text)}.astype(mx.{dtype})"


def at_frame(frame: Frame | None, is_method: bool = False) -> Expression | None:
    """Return the call at a frame, if it is the user's own and stands on one line."""
    if frame is None or frame.in_mlx or frame.column is None or frame.end_column is None:
        return None
    with suppressed(SyntaxError, ValueError):
        raw = frame.text().encode()[frame.column : frame.end_column]
        parts = _operands(ast.parse(raw.decode(), mode="eval").body, is_method)
        if parts and not any(isinstance(part, ast.Starred) for part in parts):
            ends = [(part.col_offset, part.end_col_offset) for part in parts]
            spans = [(len(raw[:start].decode()), len(raw[:end].decode())) for start, end in ends]
            return Expression(raw.decode(), spans, frame)
    return None


def _operands(tree: ast.expr, is_method: bool) -> list[ast.expr]:
    match tree:
        case ast.BinOp():
            return [tree.left, tree.right]
        case ast.UnaryOp():
            return [tree.operand]
        case ast.Call(ast.Attribute(ast.Subscript(ast.Attribute(owner, "at"), index))):
            return [owner, index, *tree.args]
        case ast.Call(ast.Attribute(owner)) if is_method:
            return [owner, *tree.args]
        case ast.Call():
            return tree.args
    return []


def _arguments(node: Node) -> list[Any]:
    """Return an op's positional arguments in the order they are written, with `Var`s for arrays."""
    args = trees.fill(node.template, node.inputs)[0]
    return list(args[::-1] if ops.is_reflected(node) else args)


def _to_cast(node: Node) -> int | None:
    """Return the position of the first array of floats, or else of integers."""
    arrays = [(i, x.dtype) for i, x in enumerate(_arguments(node)) if isinstance(x, Var)]
    kinds = mx.floating, mx.integer
    return next((i for kind in kinds for i, dtype in arrays if mx.issubdtype(dtype, kind)), None)


def of(visit: Visit) -> Expression:
    """Return an op's call as the user wrote it, or else a stand-in with the operands a and x."""
    stack, name = visit.site.stack, ops.display_name(visit.node)
    found = at_frame(stack[-1] if stack else None, visit.node.op.startswith("array."))
    # A builtin has no frame, so `sum(xs)` and `list(map(mx.log, xs))` are the sites of their ops.
    callee = found.text.partition("(")[0] if found else ""
    if found is not None and (callee == name or not hasattr(builtins, callee)):
        position = _to_cast(visit.node)
        return found._replace(to_cast=position if position in range(len(found.spans)) else None)
    if name in ops.SYMBOLS:
        text = "x ** p" if name == "power" else f"a {ops.SYMBOLS[name]} x"
        return Expression(text, [(0, 1), (len(text) - 1, len(text))], None)
    text = f"mx.{name}(x{'' if name in ops.DOMAINS or name == 'exp' else ', ...'})"
    return Expression(text, [(len(name) + 4, len(name) + 5)], None)


def operand_changed(visit: Visit, position: int, form: str, around: str = "{call}") -> Code:
    """Return the line with an operand `{x}` put into `form`, and the `{call}` into `around`."""
    call = of(visit)
    x = call.operand(position)
    if "{x} +" in form and _parses_as(x, _LOOSER_THAN_A_SUM):
        x = f"({x})"
    if "{x}" in around and not x.isidentifier():  # compute it once
        x = _unused_name(call.frame)
        around = around.replace("{x}", "({x} := {first})", 1)
    changed = call.with_operand(position, form.format(x=x))
    return call.in_line(around.format(call=changed, x=x, first=call.operand(position)))


def _unused_name(frame: Frame | None) -> str:
    """Return a name for a variable that the source around a line does not have."""
    used = set(re.findall(r"\w+", " ".join(map(frame.text, _NEAR)) if frame else ""))
    names = itertools.chain(["v"], (f"v{n}" for n in itertools.count(2)))
    return next(name for name in names if name not in used)


def wrapped(visit: Visit, around: str) -> Code:
    """Return the line with the `{call}` put into `around`."""
    call = of(visit)
    return call.in_line(around.format(call=call.text))


def widened(call: Expression, wide: str, back: str | None = None) -> Code:
    """Return the line with its first array cast to `wide`, and its result to `back`."""
    starts_with_a_literal = as_dtype(call.operand(0), wide) == call.operand(0)
    position = int(starts_with_a_literal) if call.to_cast is None else call.to_cast
    text = call.with_operand(position, as_dtype(call.operand(position), wide))
    return call.in_line(as_dtype(text, back) if back else text)


def number_changed(visit: Visit, old: float, new: float) -> Code:
    """Return the line with another number for `old`, if the call is given that."""
    call = of(visit)
    for position, value in enumerate(_arguments(visit.node)[: len(call.spans)]):
        if call.frame is not None and isinstance(value, (int, float)) and value == old:
            return call.in_line(call.with_operand(position, f"{new:.1f}"))
    if math.isinf(old):
        return wrapped(visit, f"mx.clip({{call}}, {-abs(new):g}, {abs(new):g})")
    return Code(f"{new:.1f}  # in place of {old:g}")


def dtype_changed(visit: Visit, old: str, new: str) -> Code:
    """Return the line of an op that should give `new`: with that for `old`, or with a cast."""
    call = of(visit)
    if ops.display_name(visit.node) == "astype":
        return call.in_line(as_dtype(call.operand(0), new))
    if f"mx.{old}" in call.text:
        return call.in_line(call.text.replace(f"mx.{old}", f"mx.{new}"))
    return widened(call, new)

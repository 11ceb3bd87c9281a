"""Writes a fix as the line to type, by changing the text of one call in the user's source."""

import ast
from typing import NamedTuple

from mlxnan.containment import suppressed
from mlxnan.core.source import Frame
from mlxnan.graph import ops
from mlxnan.graph.walk import Visit

_LOOSER_THAN_A_SUM = (ast.Compare, ast.BoolOp, ast.IfExp)


class Code(NamedTuple):
    """Text to type, and the line that it replaces, if it replaces one."""

    text: str
    frame: Frame | None = None


class Expression(NamedTuple):
    """The text of a call, and where in it each operand is."""

    text: str
    spans: list[tuple[int, int]]
    frame: Frame | None  # None for a stand-in, such as `mx.log(x)`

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
        raw = self.frame.text().encode()
        before, after = raw[: self.frame.column].decode(), raw[self.frame.end_column :].decode()
        rest = after.partition("  #")[0].rstrip()
        is_alone = before.rstrip().endswith(("=", "(", ",", "return")) and rest[:1] in (
            "",
            ")",
            ",",
        )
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
        tree = ast.parse(raw.decode(), mode="eval").body
        parts: list[ast.expr] = []
        if isinstance(tree, ast.BinOp):
            parts = [tree.left, tree.right]
        elif isinstance(tree, ast.UnaryOp):
            parts = [tree.operand]
        elif isinstance(tree, ast.Call):
            owner = [tree.func.value] if is_method and isinstance(tree.func, ast.Attribute) else []
            parts = [*owner, *tree.args]
        if parts:
            ends = [(part.col_offset, part.end_col_offset) for part in parts]
            spans = [(len(raw[:start].decode()), len(raw[:end].decode())) for start, end in ends]
            return Expression(raw.decode(), spans, frame)
    return None


def of(visit: Visit) -> Expression:
    """Return an op's call as the user wrote it, or else a stand-in with the operands a and x."""
    stack, name = visit.site.stack, ops.display_name(visit.node)
    found = at_frame(stack[-1] if stack else None, visit.node.op.startswith("array."))
    if found is not None:
        return found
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
        around, x = around.replace("{x}", "(v := {first})", 1), "v"
    changed = call.with_operand(position, form.format(x=x))
    return call.in_line(around.format(call=changed, x=x, first=call.operand(position)))


def wrapped(visit: Visit, around: str) -> Code:
    """Return the line with the `{call}` put into `around`."""
    call = of(visit)
    return call.in_line(around.format(call=call.text))


def widened(call: Expression, wide: str, back: str | None = None) -> Code:
    """Return the line with its first array cast to `wide`, and its result to `back`."""
    position = int(as_dtype(call.operand(0), wide) == call.operand(0))
    text = call.with_operand(position, as_dtype(call.operand(position), wide))
    return call.in_line(as_dtype(text, back) if back else text)


def number_changed(visit: Visit, old: float, new: float) -> Code:
    """Return the line with another number for `old`, if that is written in the call."""
    call = of(visit)
    for position in range(len(call.spans)):
        with suppressed(SyntaxError, ValueError):
            text = call.operand(position)
            if text.endswith(("inf", 'inf")', "inf')")) or ast.literal_eval(text) == old:
                return call.in_line(call.with_operand(position, f"{new:.1f}"))
    if abs(old) == float("inf"):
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

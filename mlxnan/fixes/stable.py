"""Finds formulas that were written out by hand, and proposes the library's stable op for each.

A pattern is an op's name and the patterns of its operands. "x" and "y" stand for any array, the
same each time, "eps" for a small constant, and a number for itself.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import mlx.core as mx

from mlxnan.fixes import code
from mlxnan.fixes.candidates import Candidate
from mlxnan.graph import functions, ops, trees
from mlxnan.graph.nodes import Call, Graph, Node, Var
from mlxnan.graph.walk import Visit, visits
from mlxnan.replay.edits import source_key
from mlxnan.replay.interpreter import Hook, Run

Pattern = Any


class Formula(NamedTuple):
    """What people write, and what to write instead."""

    title: str
    patterns: list[Pattern]
    text: str  # with {x}, {y}, {eps}, {axis} and {keepdims}; {grouped_x} is safe beside an operator
    function: Callable[..., mx.array]  # of the same, by keyword


def _mean_square(x: Pattern) -> Pattern:
    return ("mean", ("square", x))


def _rms_norm(x: mx.array, eps: float = 0.0, axis: Any = None, **_: Any) -> mx.array:
    if axis not in (-1, x.ndim - 1):
        raise ValueError("fast.rms_norm works along the last axis")
    return mx.fast.rms_norm(x, None, eps)


_MEAN_SQUARES = _mean_square("x"), ("add", _mean_square("x"), "eps")
_ONE_PLUS_EXP = "add", 1, ("exp", "x")
_FORMULAS = (
    Formula(
        "mx.sigmoid",
        [
            ("divide", 1, ("add", 1, ("exp", ("negative", "x")))),
            ("reciprocal", ("add", 1, ("exp", ("negative", "x")))),
            ("divide", ("exp", "x"), _ONE_PLUS_EXP),
        ],
        "mx.sigmoid({x})",
        lambda x, **_: mx.sigmoid(x),
    ),
    Formula(
        "mx.sigmoid",
        [("divide", 1, _ONE_PLUS_EXP)],
        "mx.sigmoid(-{grouped_x})",
        lambda x, **_: mx.sigmoid(-x),
    ),
    Formula(
        "a product with mx.sigmoid",
        [("divide", "y", ("add", 1, ("exp", ("negative", "x"))))],
        "{grouped_y} * mx.sigmoid({x})",
        lambda x, y, **_: y * mx.sigmoid(x),
    ),
    Formula(
        "mx.logaddexp",
        [("log", _ONE_PLUS_EXP), ("log1p", ("exp", "x"))],
        "mx.logaddexp({x}, 0)",
        lambda x, **_: mx.logaddexp(x, 0),
    ),
    Formula(
        "mx.logaddexp",
        [("log", ("add", ("exp", "x"), ("exp", "y")))],
        "mx.logaddexp({x}, {y})",
        lambda x, y, **_: mx.logaddexp(x, y),
    ),
    Formula(
        "mx.logsumexp",
        [("log", ("sum", ("exp", "x")))],
        "mx.logsumexp({x}, axis={axis}, keepdims={keepdims})",
        lambda x, axis, keepdims, **_: mx.logsumexp(x, axis, keepdims),
    ),
    Formula(
        "mx.softmax",
        [("divide", ("exp", "x"), ("sum", ("exp", "x")))],
        "mx.softmax({x}, axis={axis})",
        lambda x, axis, **_: mx.softmax(x, axis),
    ),
    Formula(
        "nn.log_softmax of the logits",
        [("log", ("softmax", "x")), ("log", ("divide", ("exp", "x"), ("sum", ("exp", "x"))))],
        "nn.log_softmax({x}, axis={axis})",
        lambda x, axis, **_: x - mx.logsumexp(x, axis, keepdims=True),
    ),
    Formula(
        "nn.log_sigmoid of the logits",
        [("log", ("sigmoid", "x"))],
        "nn.log_sigmoid({x})",
        lambda x, **_: -mx.logaddexp(-x, 0),
    ),
    Formula(
        "nn.log_sigmoid of the logits",
        [("log", ("subtract", 1, ("sigmoid", "x"))), ("log1p", ("negative", ("sigmoid", "x")))],
        "nn.log_sigmoid(-{grouped_x})",
        lambda x, **_: -mx.logaddexp(x, 0),
    ),
    Formula(
        "mx.var",
        [("subtract", _mean_square("x"), ("square", ("mean", "x")))],
        "mx.var({x}, axis={axis}, keepdims={keepdims})",
        lambda x, axis, keepdims, **_: mx.var(x, axis, keepdims),
    ),
    Formula(
        "mx.fast.rms_norm",
        [
            *(("multiply", "x", ("rsqrt", each)) for each in _MEAN_SQUARES),
            *(("divide", "x", ("sqrt", each)) for each in _MEAN_SQUARES),
        ],
        "mx.fast.rms_norm({x}, None, {eps})",
        _rms_norm,
    ),
    Formula("mx.log1p", [("log", ("add", 1, "x"))], "mx.log1p({x})", lambda x, **_: mx.log1p(x)),
    Formula(
        "mx.expm1", [("subtract", ("exp", "x"), 1)], "mx.expm1({x})", lambda x, **_: mx.expm1(x)
    ),
    Formula(
        "mx.expm1", [("subtract", 1, ("exp", "x"))], "-mx.expm1({x})", lambda x, **_: -mx.expm1(x)
    ),
    Formula(
        "a sum of logarithms",
        [("log", ("prod", "x"))],
        "mx.log({x}).sum(axis={axis}, keepdims={keepdims})",
        lambda x, axis, keepdims, **_: mx.log(x).sum(axis, keepdims),
    ),
)
_ALONG_AN_AXIS = ("sum", "mean", "prod", "softmax")
_SHAPE_ONLY = ops.RESHAPES | ops.TRANSPOSES | {"squeeze", "expand_dims", "getitem"}


@dataclass
class _Match:
    """One place where a formula is written out."""

    found: dict[str, Any] = field(default_factory=dict)  # a `Var` for x and y, and the constants
    texts: dict[str, tuple[Visit, int]] = field(default_factory=dict)  # where x and y are written
    members: list[Visit] = field(default_factory=list)  # the last op first
    moves: list[Visit] = field(default_factory=list)  # between its ops, in the order they ran

    def extended(self, visit: Visit | None = None, **found: Any) -> "_Match | None":
        """Return a copy with more in it, or None if that contradicts it."""
        if any(self.found.get(key, value) != value for key, value in found.items()):
            return None
        members = self.members + ([visit] if visit else [])
        return _Match(self.found | found, dict(self.texts), members, self.moves)


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self.visits = [visit for visit in visits(graph.nodes) if not visit.node.bodies]
        self._makers = {(v.parent, var): v for v in self.visits for var in v.node.outputs}

    def _maker(self, operand: Any, reader: Visit) -> Visit | None:
        return self._makers.get((reader.parent, operand)) if isinstance(operand, Var) else None

    def whole(self, visit: Visit, pattern: Pattern) -> _Match | None:
        """Return how a pattern matches the ops that end in a visit."""
        if ops.display_name(visit.node) != pattern[0]:
            return None
        return next(self._op(visit, pattern, _Match()), None)

    def _past_moves(self, maker: Visit | None, match: _Match) -> tuple[Visit | None, _Match]:
        """Step over reshapes and lookups, which a function of each element may come before."""
        nodes = [visit.node for visit in match.members]
        if all(len(n.inputs) == 1 and ops.display_name(n) in ops.ELEMENTWISE for n in nodes):
            while maker and ops.display_name(maker.node) in _SHAPE_ONLY | ops.GATHERS:
                match = replace(match, moves=[maker, *match.moves])
                maker = self._maker(maker.node.inputs[0], maker)
        return maker, match

    def _op(self, visit: Visit, pattern: Pattern, match: _Match) -> Iterator[_Match]:
        node, name = visit.node, ops.display_name(visit.node)
        args, kwargs = trees.fill(node.template, node.inputs)
        given = list(args[::-1] if ops.is_reflected(node) else args)
        if (name == "power" and _is(given[1], 2)) or (name == "multiply" and given[0] is given[-1]):
            name, given = ("square", given[:1]) if pattern[0] == "square" else (name, given)
        settings = {}
        if name in _ALONG_AN_AXIS:
            settings = dict(zip(("axis", "keepdims"), given[1:], strict=False)) | kwargs
            settings = {"axis": settings.get("axis"), "keepdims": settings.get("keepdims", False)}
            given = given[:1]
        extended = match.extended(visit, **settings)
        if name != pattern[0] or len(given) != len(pattern) - 1 or extended is None:
            return
        orders = [(0, 1), (1, 0)] if name in ("add", "multiply") else [range(len(given))]
        for order in orders:
            matches = [extended]
            for position, part in zip(order, pattern[1:], strict=True):
                place = visit, position
                matches = [m for each in matches for m in self._part(given, place, part, each)]
            yield from matches

    def _part(
        self, given: list[Any], place: tuple[Visit, int], pattern: Pattern, match: _Match
    ) -> Iterator[_Match]:
        operand = given[place[1]]
        if isinstance(pattern, tuple):
            maker, match = self._past_moves(self._maker(operand, place[0]), match)
            if maker is not None:
                yield from self._op(maker, pattern, match)
        elif isinstance(pattern, int):
            yield from [match] if _is(operand, pattern) else []
        elif isinstance(operand, float if pattern == "eps" else Var):
            extended = match.extended(None, **{pattern: operand})
            if extended is not None:
                extended.texts.setdefault(pattern, place)
                yield extended


def _is(operand: Any, number: int) -> bool:
    return isinstance(operand, (int, float)) and operand == number


def candidates(graph: Graph, involved: list[Visit]) -> Iterator[Candidate]:
    """Yield a stable op for each formula that one of the involved ops is part of."""
    matcher = _Matcher(graph)
    # Formulas with one title go together, as log(p) and log(1 - p) do in a cross entropy.
    for title, formulas in itertools.groupby(_FORMULAS, key=lambda formula: formula.title):
        found = [
            (formula, match)
            for formula in formulas
            for pattern in formula.patterns
            for visit in matcher.visits
            if (match := matcher.whole(visit, pattern))
        ]
        own: dict[object, tuple[Formula, _Match]] = {}
        for formula, match in found:
            if any(visit in involved for visit in match.members):
                own.setdefault(source_key(match.members[0]), (formula, match))
        if own:
            hook = _Replacing([pair for pair in found if source_key(pair[1].members[0]) in own])
            yield Candidate(title, (), code=_code(list(own.values())), make_hook=hook.make)


class _Replacing:
    """Makes hooks that compute the last op of each match from its x and y."""

    def __init__(self, found: list[tuple[Formula, _Match]]) -> None:
        self._found = {match.members[0]: (formula, match) for formula, match in found[::-1]}
        self._read: set[Node] = {v.node for _, m in found for v in (*m.members, *m.moves)}

    def make(self) -> Hook:
        seen: dict[Var, mx.array] = {}

        def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
            if visit.node in self._read:
                seen.update(zip(visit.node.inputs, trees.arrays(call), strict=True))
            if visit not in self._found:
                return run(call)
            formula, match = self._found[visit]
            found = {k: seen[x] if isinstance(x, Var) else x for k, x in match.found.items()}
            result = formula.function(**found)
            for node in (move.node for move in match.moves):
                args, kwargs = trees.fill(node.template, [result, *map(seen.get, node.inputs[1:])])
                result = functions.function_of(node)(*args, **kwargs)
            if result.shape != run(call)[0].shape:
                raise ValueError("the formula broadcasts in another way than the stable op")
            return [result]

        return hook


def _stable_text(formula: Formula, match: _Match) -> tuple[str, str]:
    """Return the stable op as it would be typed, and its x."""
    texts = {name: code.of(visit).operand(at) for name, (visit, at) in match.texts.items()}
    grouped = {f"grouped_{name}": code.grouped(text) for name, text in texts.items()}
    given = {"eps": 0.0} | match.found | texts | grouped
    return formula.text.format(**given).replace(", keepdims=False", ""), texts["x"]


def _code(found: list[tuple[Formula, _Match]]) -> code.Code:
    if len(found) > 1:
        new = ", ".join(_stable_text(*pair)[0] for pair in found)
        old = ", ".join(code.of(match.members[0]).text for _, match in found)
        return code.Code(f"{new}  # and use them for {old}", None)
    match = found[0][1]
    (text, x), last = _stable_text(*found[0]), match.members[0]
    callers = {visit.site.stack[:-1] for visit in match.members}
    frames = [v.site.frame for v in match.members if v.site.frame and last.site.frame]
    earlier = [
        f.text().strip() for f in frames if last.site.frame and f.line < last.site.frame.line
    ]
    is_rebound = any(line.startswith(f"{x} =") for line in earlier)
    if match.moves or len(callers) > 1 or is_rebound:  # the last line lacks x as it was
        return code.Code(f"{text}  # and use it for {code.of(last).text}", None)
    return code.of(last).in_line(text)

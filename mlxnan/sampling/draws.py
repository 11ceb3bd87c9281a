"""The random draws of a graph: those that repeat in every call, and the graph with other keys."""

import functools
import random
from collections.abc import Iterable
from dataclasses import replace

import mlx.core as mx

from mlxnan.core.source import Frame
from mlxnan.fusion import stale_trace
from mlxnan.graph import trees
from mlxnan.graph.construct import new_node
from mlxnan.graph.nodes import Graph, Node, Trace, Var
from mlxnan.graph.ops import MAKE_KEYS
from mlxnan.graph.walk import Visit, walk
from mlxnan.replay.rewrite import per_node
from mlxnan.report.model import Hazard

Source = tuple[str, Frame | None]


def is_draw(node: Node) -> bool:
    """Return whether an op turns a key into noise."""
    is_random = node.op.startswith("random.") and node.op not in MAKE_KEYS
    return is_random and any(var.dtype == mx.uint32 for var in node.inputs)


def draws(graph: Graph) -> list[Node]:
    """Return the draws in the order they ran. One in a compiled function is listed once."""
    return list(dict.fromkeys(filter(is_draw, walk(graph.nodes))))


def key_position(draw: Node) -> int:
    """Return the key's position among a draw's inputs. No positional array can follow it."""
    kwargs = trees.fill(draw.template, range(len(draw.inputs)))[1]
    if kwargs.get("key") is not None:
        return int(kwargs["key"])
    return trees.leaves(draw.template[0]).count(trees.Hole) - 1


def salt(seed: int) -> int:
    """Return the bits that a seed flips in each word of a key: never 0, and few enough for MLX."""
    return random.Random(f"mlxnan {seed}").randrange(1, 1 << 31)


def reseeded(graph: Graph, seed: int) -> Graph:
    """Return the graph with other noise, eager or compiled, and the same inputs and values.

    Each key is changed just before its draw. That reaches frozen and explicit keys too, and draws
    that shared a key still do.
    """
    flips = salt(seed)

    def edit(node: Node) -> list[Node]:
        if not is_draw(node):
            return [node]
        inputs, at, key = list(node.inputs), key_position(node), Var(mx.uint32)
        flip = new_node("bitwise_xor", [inputs[at]], [key], node)
        flip.template = (trees.Hole, flips), {}
        inputs[at] = key
        return [flip, replace(node, inputs=inputs)]

    return per_node(graph, edit)


def is_noise(node: Node) -> bool:
    """Return whether it is a draw, other than those for the first weights of MLX's layers."""
    stack = node.site.stack
    return is_draw(node) and not any(f.in_mlx and f.function == "__init__" for f in stack)


def source_of(visit: Visit) -> Source:
    """Return what all runs of one piece of source have in common, in every layer and call."""
    return visit.node.op, visit.site.frame


def repeated_among(draws: Iterable[Visit]) -> dict[Visit, Hazard]:
    """Return the draws that take their keys from `mx.random.state` where that is not captured."""
    frozen_key, keyless = functools.cache(stale_trace.frozen_key), functools.cache(_keyless)
    found = {}
    for draw in draws:
        call = next((v for v in reversed(draw.ancestry()) if v.node.trace), None)
        if call is None or (trace := call.node.trace) is None:
            continue
        if draw.node.site.stack in keyless(trace) and (hazard := frozen_key(trace, call.site)):
            found[draw] = hazard
    return found


def _keyless(trace: Trace) -> set[tuple[Frame, ...]]:
    """Return the stacks of keyless draws, which `reseeded` keeps though it changes their `Var`s."""
    return {node.site.stack for node in walk(trace.body.nodes) if node.op == "random.next_key"}

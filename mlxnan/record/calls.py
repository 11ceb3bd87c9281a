"""The handlers that record each kind of op. Each runs the real call exactly once."""

import ast
import functools
import os
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan import compat
from mlxnan.graph import trees
from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Node, Source
from mlxnan.graph.ops import IN_PLACE
from mlxnan.record import sites
from mlxnan.record.lazy import LiveValue
from mlxnan.record.recorder import Recorder, active, failsafe, note_failure
from mlxnan.record.state import paused

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# MLX iterates over a short array with one split, and over a long one by indexing.
_ITERATED_AT_ONCE = 32
_MOST_IN_A_LIST, _MOST_IN_NUMPY = 32, 4096  # numbers that are kept as they were given
_OWN_FRAMES = 3  # at least, above `Recorder.describe`: `op`, the dispatch and the stand-in


def op(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Record an ordinary op: arrays and constants in, arrays out."""
    node: Node | None
    # As `begin` and `finish`, but without their wrappers: this runs for nearly every call.
    try:
        node, values = recorder.describe(name, (args, kwargs), _OWN_FRAMES)
    except Exception as error:
        note_failure(error)
        node = None
    result = real(*args, **kwargs)
    made = args[0] if name in IN_PLACE and result is not NotImplemented else result
    if _wraps_an_array(args, kwargs):
        start_record(recorder, made, "unseen")
    elif node is None or type(made) is not mx.array:
        finish(recorder, None if node is None else (node, values), made)
    else:
        try:
            recorder.add_op(node, values, made)
        except Exception as error:
            note_failure(error)
    return result


def _wraps_an_array(args: Args, kwargs: Kwargs) -> bool:
    """Return whether MLX gets an operand by running its Python, which we may not run again."""
    items = (*args, *kwargs.values()) if kwargs else args
    if trees.PLAIN.issuperset(map(type, items)):
        return False
    return any(hasattr(type(item), "__mlx_array__") for item in items)


@failsafe
def finish(recorder: Recorder, begun: tuple[Node, list[LiveValue]] | None, result: Any) -> None:
    """Add the node that `Recorder.begin` described, or forget its outputs if that failed."""
    outputs = trees.arrays(result)
    if begun is None:
        recorder.disown(outputs)
    elif outputs:
        recorder.finish(begun[0], recorder.pending_for(*begun), outputs)


@failsafe
def start_record(recorder: Recorder, tree: Any, source: Source, given: Any = None) -> None:
    """Make an input of each array in a tree, named by its place there. `given` made the tree."""
    site = sites.here()[0]
    for name, array in zip(trees.names(tree), trees.arrays(tree), strict=True):
        live = recorder.add_input(array, source, site, name if name and source == "file" else None)
        assert live.input is not None
        if source == "file":
            live.input.file = name_of_file(given)
        else:
            live.input.literal = _literal(given, array)


def name_of_file(file: Any) -> str | None:
    """Return the path of what `mx.load` or a save was given. A buffer has none."""
    path = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    return os.fsdecode(path) if isinstance(path, (str, os.PathLike)) else None


def _literal(given: Any, array: mx.array) -> Any:
    """Return a copy of the numbers that an array was made from, if they are few."""
    if type(given) is np.ndarray:
        is_rounded = given.dtype.kind == "f" and given.itemsize > array.itemsize
        return given.copy() if is_rounded and given.size <= _MOST_IN_NUMPY else None
    if type(given) is list and array.size <= _MOST_IN_A_LIST:
        return trees.map_leaves(lambda number: number, given)
    return given if isinstance(given, float) else None


def draw(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Record a random op, with the key that it took if it was given none."""
    state = compat.random_key()
    failsafe(recorder.value_of)(state)  # while it can still be told from an unknown array
    result = real(*args, **kwargs)
    if compat.random_key() is not state:
        key = mx.random.split(state)[1]
        split = recorder.begin("random.next_key", ((state,), {}))
        finish(recorder, split, [compat.random_key(), key])
        args, kwargs = _with_key(real, args, kwargs, key) or (args, kwargs)
    finish(recorder, recorder.begin(name, (args, kwargs)), result)
    return result


@failsafe
def _with_key(real: Function, args: Args, kwargs: Kwargs, key: mx.array) -> tuple[Args, Kwargs]:
    """Return the same call with a key, in place of a None that was given by position."""
    if any(item is None for item in args) and (at := _key_position(real)) < len(args):
        return (*args[:at], key, *args[at + 1 :]), kwargs
    return args, kwargs | {"key": key}


@functools.cache
def _key_position(real: Any) -> int:
    """Find `key` in a signature, from its text: `inspect` cannot read a nanobind function."""
    definition: Any = ast.parse(f"{real.__nb_signature__[0][0]}: ...").body[0]
    names = [parameter.arg for parameter in definition.args.posonlyargs + definition.args.args]
    return names.index("key") if "key" in names else len(names)


def conversion(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Record `asarray` or the like: as an op when given arrays, and otherwise as an input."""
    if _is_computed(args, kwargs):
        return op(recorder, name, real, args, kwargs)
    result = real(*args, **kwargs)
    source: Source = "unseen" if _wraps_an_array(args, kwargs) else "data"
    start_record(recorder, result, source, args[0] if args else None)
    return result


def constructor(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> None:
    """Record `mx.array(...)`, which arrives as `__init__` of an array that is not usable yet."""

    def build(*rest: Any, **keywords: Any) -> mx.array:
        real(args[0], *rest, **keywords)
        return args[0]

    conversion(recorder, "array", build, args[1:], kwargs)


def _is_computed(args: Args, kwargs: Kwargs) -> bool:
    """Return whether a conversion is an op. One to float16 is, since a number can overflow."""
    dtypes = [item for item in (*args, *kwargs.values()) if isinstance(item, mx.Dtype)]
    return mx.float16 in dtypes or bool(trees.arrays((args, kwargs)))


def copy(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Record `__deepcopy__` as a copy, without its memo."""
    return op(recorder, "array.__copy__", lambda _: real(*args, **kwargs), args[:1], {})


def unpickling(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> None:
    """Record an unpickled array as an input."""
    real(*args, **kwargs)
    start_record(recorder, args[0], "data")


def load(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Record each array of `mx.load` as an input, under its name in the file."""
    result = real(*args, **kwargs)
    for part in result if isinstance(result, tuple) else (result,):
        start_record(recorder, part, "file", args[0] if args else kwargs.get("file"))
    return result


def iteration(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Record iteration over an array as the ops that MLX uses for it."""
    (array,) = args
    rows = real(array)
    if len(array) <= _ITERATED_AT_ONCE:
        return iter(op(recorder, name, lambda _: list(rows), args, kwargs))
    frozen = op(recorder, "array.__copy__", trees.snapshot, args, {})
    return _each_row(frozen, rows)


def _each_row(array: mx.array, rows: Iterator[mx.array]) -> Iterator[mx.array]:
    for index, row in enumerate(rows):
        if (recorder := active()) is not None:
            with paused():
                finish(recorder, recorder.begin("array.__getitem__", ((array, index), {})), row)
        yield row


def opaque(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Record a call that can be run again but not looked into."""
    begun = recorder.begin("opaque", (args, kwargs), function=real, name=name)
    result = real(*args, **kwargs)
    if begun is not None:
        recorder.note_unseen(begun[0].site)
    finish(recorder, begun, result)
    return result


def unrecorded(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Run an export without recording it: it traces the program's Python and computes nothing."""
    return real(*args, **kwargs)

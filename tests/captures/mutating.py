"""Edits a capture's JSON and seals it again, so that the edit gets past the digest."""

import copy
import json

from mlxnan.captures import files

ODD = [
    *(
        None,
        True,
        -1,
        0,
        1,
        2,
        7,
        2**31,
        2**64,
        10**400,
        0.5,
        -1e308,
        "",
        "\n",
        "float16",
        "compile",
    ),
    *("opaque", "vmap", "gpu", [], [0], [[]], [0] * 100, {}, {"array": None}, {"tuple": []}),
    *({"set": [[]]}, {"numpy": ["object", [1], 0]}, {"range": [0, 10**18, 1]}, {"float": "nan"}),
]


def rewrite(path, change):
    document = json.loads((path / files.DOCUMENT).read_text())
    change(document)
    (path / files.DOCUMENT).write_text(json.dumps(files.sealed(document)))


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated(document, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        everywhere = list(places(document))
        holder, key = rng.choice(everywhere)
        other, other_key = rng.choice(everywhere)
        kind = rng.randrange(4)
        if kind == 0:
            del holder[key]
        elif kind == 1 and type(holder[key]) is int:
            holder[key] += rng.choice([-2, -1, 1, 2])
        else:
            holder[key] = copy.deepcopy(other[other_key] if kind == 2 else rng.choice(ODD))

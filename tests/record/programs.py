"""Writes seeded random MLX programs as source text.

One 4 by 4 array, `h`, runs through every line, so a fault on any line is likely to reach a result.
Lines at the top of the module run before recording begins, and `main` runs during it.
"""

import linecache
import random
from dataclasses import dataclass, field, replace

from record.comparing import MLX_IS_OLDER

# `{a}` is any array in scope, which may belong to an enclosing function.
OPS = [
    "h = mx.tanh(h @ {a})",
    "h = mx.sin(h) * {a} + 0.25",
    "h = mx.sigmoid(h - {a}.T)",
    "h = h / (1 + mx.square({a}))",
    "h = mx.softmax(h * 2, axis=0)",
    "h = mx.logaddexp(h, {a}) - 1",
    "h = mx.maximum(h, {a} - 0.5)",
    "h = mx.where({a} > 0.1, h, -h)",
    "h = mx.cumsum(h, axis=1) / 4",
    "h = h - h.mean(axis=0, keepdims=True) * 0.5",
    "h = mx.sqrt(1 + h * h) - 1",
    "h = mx.fast.rms_norm(h, None, 0.1)",
    "h = softplus(h) * 0.5",
    "h = mx.einsum('ij,kj->ik', h, {a}) / 4",
    "h = mx.concatenate(mx.split(h, 2)[::-1])",
    "h = mx.stack([row * 0.5 for row in h])",
    "h = mx.array([h, {a}.astype(h.dtype)]).mean(0)",
    "h = h.reshape(2, 8).T.reshape(4, 4)",
    "h = h[::-1] * 0.5 + {a}[1, None]",
    "h = h[order]",
    "h = h * (mx.argmax({a}, axis=1) % 2 + 1) / 2",
    "h = h + ({a} * 8).astype(mx.int32).astype(mx.float32) / 16",
    "h = h.astype(mx.float16)",
    "h = h.astype(mx.bfloat16)",
    "h = h.astype(mx.float32)",
    "h = h * 0.5; alias = h; h += {a}; h = alias * 0.5",
    "h = h * 0.5; copy = mx.array(h); h *= 0.5; h = h + copy",
    "h = h * 1; h[1:3] = {a}[:2] * h[:2]",
]
# MLX cannot vectorise these, or lacks some of their derivatives.
OPS_OUTSIDE_TRANSFORMS = [
    "h = h.at[order // 2].add({a}.astype(h.dtype)) / 3",
    "h = h * 1; h[order[:2], 1] = 0.5",
    "h = mx.sort(h, axis=0)",
    "h = mx.fft.irfft(mx.fft.rfft(h.astype(mx.float32)))",
]
DRAWS = [
    "h = h + mx.random.normal((4, 4){key}) * 0.1",
    "h = h * mx.random.uniform(0.5, 1, (4,), mx.float16{key})",
    "h = h * (1 + mx.random.bernoulli(0.5, (4, 4){key})) / 2",
    "h = h[mx.random.permutation(4{key})]",
]
# `d` carries no gradient, or else the discarded values would come back in the backward pass.
DECOYS = [
    "h = h + mx.where(d > 1e4, mx.log(-1 - d * d), 0)",
    "h = h + mx.concatenate([d * 0.1, mx.sqrt(-1 - d * d)])[:4]",
    "h = mx.softmax(h + mask, axis=1)",
    "h = mx.softmax(mx.where(mx.eye(4) > 0, -mx.inf, h), axis=1)",
    "h = h + 1 / mx.exp(d.astype(mx.float32) + 200)",
    "h = h + mx.exp(mx.log(d * 0))",
]
HARMLESS_RESULTS = [
    "mx.eval(h + mask)",
    "mx.eval(mx.log(mx.zeros_like(h)))",
    "mask = mx.triu(mx.full((4, 4), -mx.inf), 1); mx.eval(mask)",
]
READS = [
    "mx.eval(h); results.append(mx.array(h))",
    "mx.async_eval(h); results.append(mx.array(h))",
    "total = h.sum(); total.item(); results.append(total)",
    "row = h[0].astype(mx.float32); np.array(row); results.append(row)",
]
FAULTS = {
    "forward": ["h = h + mx.log(-1 - h * h)  # origin"],
    "overflow": [
        "big = mx.square((h + 300).astype(mx.float16))  # origin",
        "h = h * 0.5",
        "h = h + (big - big)  # becomes NaN",
    ],
    "backward": ["h = h + mx.sqrt(h * 0)  # origin"],
}

# How to make `{g}` from the function `{f}`, and how to call it.
TRANSFORMS = {
    "grad": ("{g} = mx.grad(lambda *xs: {f}(*xs).sum(), argnums=(0, 1))", "h = sum({g}(h, {a}))"),
    "value_and_grad": (
        "{g} = mx.value_and_grad(lambda p, x: ({f}(p['w'], x).mean(), x))",
        "(loss, aux), grads = {g}({{'w': h}}, x={a}); h = grads['w'] + loss * aux",
    ),
    "vjp": ("{g} = {f}", "(y,), (dh, _) = mx.vjp({g}, [h, {a}], [mx.ones((4, 4))]); h = y + dh"),
    "jvp": ("{g} = {f}", "(y,), (dy,) = mx.jvp({g}, [h, h * 2], [h * 0 + 1, h]); h = y + dy"),
    "vmap": ("{g} = mx.vmap({f}, (0, None), 2)", "h = {g}(mx.stack([h, h * 0.5]), {a}).mean(2)"),
    "checkpoint": ("{g} = mx.checkpoint({f})", "h = {g}(h, {a})"),
    "custom_function": ("{g} = mx.custom_function({f})", "h = {g}(h, {a})"),
    "compile": (
        "{g} = mx.compile({f}, inputs=mx.random.state, outputs=mx.random.state)",
        "h = {g}({g}(h, {a}), {a})",
    ),
}
if MLX_IS_OLDER:  # on 0.31.1, some of these programs crash in jvp with nothing recording
    del TRANSFORMS["jvp"]
RULES = {
    "vjp": ("primals, cot, output", "[(cot * mx.cos(p)).astype(p.dtype) for p in primals]"),
    "jvp": ("primals, ts", "sum(t * 0.5 for t in ts if t is not None).astype(mx.float32)"),
}
_REVERSE = {"grad", "value_and_grad", "vjp"}

PRELUDE = """\
import mlx.core as mx
import numpy as np
from mlx.core import tanh
softplus = mx.compile(lambda x: mx.logaddexp(x, 0), shapeless=True)
order = mx.array([2, 0, 3, 1])
mask = mx.triu(mx.full((4, 4), -mx.inf), 1)
weight = mx.sin(mx.arange(16.0)).reshape(4, 4)
mx.eval(mask, weight)
"""


@dataclass(frozen=True)
class Scope:
    arrays: tuple[str, ...]
    transforms: tuple[str, ...] = ()  # those around it, outermost first


@dataclass
class Program:
    file: str
    source: str

    def load(self):
        """Run the top of the module, and return `main`, which returns what it evaluated."""
        linecache.cache[self.file] = len(self.source), None, self.source.splitlines(True), self.file
        names = {"__name__": "program"}
        exec(compile(self.source, self.file, "exec"), names)
        return names["main"]

    def line_of(self, comment):
        lines = enumerate(self.source.splitlines(), 1)
        return next(number for number, line in lines if line.endswith(f"# {comment}"))


def generate(seed, decoys=False, fault=None):
    """A healthy program, or one with a fault from `FAULTS` on the line that says "origin"."""
    writer = _Writer(random.Random(seed), decoys)
    main = writer.main(seed, fault)
    source = PRELUDE + "\n".join(writer.early + main) + "\n"
    return Program(f"<program {seed} {decoys} {fault}>", source)


def _indented(lines):
    return ["    " + line for line in lines]


@dataclass
class _Writer:
    rng: random.Random
    decoys: bool
    early: list[str] = field(default_factory=list)
    names: int = 0

    def main(self, seed, fault):
        start = ["global mask", f"mx.random.seed({seed})", "results = []"]
        start += ["h = mx.random.uniform(-1, 1, (4, 4))"]
        body = self.block(Scope(("weight",)), self.rng.randint(5, 9), fault)
        end = ["mx.eval(h)", "return [*results, h]"]
        return ["def main():", *_indented(start + body + end)]

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def block(self, scope, length, fault):
        lines, faulty = [], self.rng.randrange(length)
        for position in range(length):
            if self.rng.random() < 0.3:
                kept = self.name("a")
                lines.append(f"{kept} = tanh(h)")
                scope = replace(scope, arrays=(*scope.arrays, kept))
            planted = fault and position == faulty
            lines += self.plant(scope, fault) if planted else self.statement(scope)
        return lines

    def plant(self, scope, fault):
        if fault == "backward" and not _REVERSE & set(scope.transforms):
            return self.transform(scope, sorted(_REVERSE), fault)
        if len(scope.transforms) < 2 and self.rng.random() < 0.5:
            # A jvp would meet a backward fault first, and a custom rule would skip it.
            hiding = {"jvp", "custom_function"} if fault == "backward" else set()
            return self.transform(scope, sorted(set(TRANSFORMS) - hiding), fault)
        return FAULTS[fault]

    def statement(self, scope):
        roll, top = self.rng.random(), not scope.transforms
        if roll < 0.3 and len(scope.transforms) < 3:
            return self.transform(scope, list(TRANSFORMS), None)
        if roll < 0.4:
            key = self.rng.choice(["", "", f", key=mx.random.key({self.rng.randrange(99)})"])
            return [self.rng.choice(DRAWS).format(key=key)]
        if roll < 0.55 and top:
            return [self.rng.choice(READS + HARMLESS_RESULTS * self.decoys)]
        if roll < 0.75 and self.decoys:
            return ["d = mx.stop_gradient(tanh(h))", self.rng.choice(DECOYS)]
        line = self.rng.choice(OPS + OPS_OUTSIDE_TRANSFORMS * top)
        return [line.format(a=self.rng.choice(scope.arrays))]

    def transform(self, scope, kinds, fault):
        if "jvp" in scope.transforms:  # MLX lacks this derivative
            kinds = [kind for kind in kinds if kind != "checkpoint"]
        kind, is_early = self.rng.choice(kinds), self.rng.random() < 0.3
        names = {"f": self.name("f"), "g": self.name("g"), "a": self.rng.choice(scope.arrays)}
        closure = ("weight",) if is_early else scope.arrays
        inner = Scope((*closure, "other"), (*scope.transforms, kind))
        body = self.block(inner, self.rng.randint(1, 3), fault)
        make, call = (text.format(**names) for text in TRANSFORMS[kind])
        made = [f"def {names['f']}(h, other):", *_indented(body)]
        made += ["    return (h + other * 0.1).astype(mx.float32)", make]
        if kind == "custom_function":
            made += self.rules(names["g"])
        if is_early:
            self.early += made
        return ([] if is_early else made) + [call, "h = tanh(h)"]

    def rules(self, custom):
        lines = []
        for role, (parameters, result) in RULES.items():
            if self.rng.random() < 0.6:
                lines += [f"@{custom}.{role}", f"def rule({parameters}):", f"    return {result}"]
        return lines

"""The lines of which programs.py makes its random programs."""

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
    "h = h.at[order].add({a}.astype(h.dtype)) / 3",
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
    "h = h + mx.nan_to_num(mx.sqrt(d - 0.5))",
    "h = h + mx.logsumexp(d + mask, axis=1) / 4",
    "h = h + mx.minimum(mx.square((d + 300).astype(mx.float16)), 0.5)",
    "h = h + mx.where(mx.isnan(gaps), d, gaps)",
    "h = h + mx.stack([mx.log(-1 - d * d), d * 0.1])[order[1] + 1]",
    "h = h + mx.argmax(d + mask, axis=1) / 4",
    "h = h + mx.fast.scaled_dot_product_attention(*[d[None, None]] * 3, scale=1, mask=mask)[0, 0]",
    "d = mx.log(d * 0) * mx.eye(4); d[:] = 0.25; h = h + d",
]
HARMLESS_RESULTS = [
    "masked.append(h + mask); mx.eval(masked[-1])",
    "masked.append(mx.where(h > 0, h, -mx.inf) / 0.7); mx.async_eval(masked[-1])",
    "masked.append(mx.minimum(mx.full((4, 4), mx.inf), h - mask)); mx.eval(masked[-1])",
    "masked.append(mx.log(mx.softmax(h + mask, axis=1))); mx.eval(masked[-1])",
    "mx.eval(mx.log(mx.zeros_like(h)))",
    "mx.eval(gaps.T.astype(mx.float16))",
    "mask = mx.triu(mx.full((4, 4), -mx.inf), 1); mx.eval(mask)",
]
READS = [
    "mx.eval(h); results.append(mx.array(h))",
    "mx.async_eval(h); results.append(mx.array(h))",
    "total = h.sum(); total.item(); results.append(total)",
    "row = h[0].astype(mx.float32); np.array(row); results.append(row)",
]
# Each spoils the elements where `spot` is true. A comment says what a report must name.
FAULTS = {
    "forward": ["h = h + mx.log(1 - spot * (2 + h * h))  # origin"],
    "overflow": [
        "big = mx.square((tanh(h) + 300 * spot).astype(mx.float16))  # origin",
        "h = h * 0.5",
        "h = h + (big - big)  # becomes NaN",
    ],
    "backward": ["h = h + mx.sqrt(h * 0 + (1 - spot))  # origin"],
    "backward where": ["h = mx.where(spot, h, h + 1 / (h * 0 + (1 - spot)))  # origin"],
    "backward rule": [
        "same = mx.custom_function(lambda x: x * 1)",
        "same.vjp(lambda x, cot, out: (cot * mx.sqrt(1 - 2.0 * spot)).astype(x.dtype))  # origin",
        "h = same(h)",
    ],
    "wide overflow": [
        "big = mx.exp((mx.stop_gradient(tanh(h)) + 800 * spot).astype({dtype}))  # origin",
        "big = (big.T + 1).T",
        "h = h + mx.real(big * 0).astype(h.dtype)  # becomes NaN",
    ],
    "log of zero": [
        "low = mx.log(mx.stop_gradient(1 + h * h) * (1 - spot))  # origin",
        "{read}",
        "h = h + low * 0  # becomes NaN",
    ],
    "mask times zero": [
        "low = mx.where(spot, -mx.inf, mx.stop_gradient(h))",
        "{read}",
        "h = h + low * 0  # origin",
    ],
    "behind finite values": [
        "big = mx.square((mx.stop_gradient(tanh(h)) + 2 + 300*spot).astype(mx.float16))  # origin",
        "small = 1 / big",
        "h = h + small / small  # becomes NaN",
    ],
    "data": [
        "batch = mx.array([[0.5, 0.25, float('nan'), 1]] * 4)  # origin",
        "h = h + batch.T.astype(mx.float16)",
    ],
}
SPOILERS = ["mx.sqrt(-1.0 * {})", "mx.expm1(200.0 * {})", "mx.log(1.0 - {})"]
SPOTS = ["mx.ones((4, 4)) > 0", "mx.eye(4) > 0", "mx.arange(16).reshape(4, 4) == 6"]

# The operands of the examples in api_examples.py, made of `h` and in the domain of every op.
OPERANDS = {
    "x": "(mx.sigmoid(h) * 0.8 + 0.1).astype({dtype})",
    "y": "(mx.sigmoid(h.T) * 0.8 + 1.1).astype({dtype})",
    "v": "(mx.sigmoid(h[0]) + mx.arange(4)).astype({dtype})",
    "w": "mx.sin(mx.tile(h, (16, 16)) + mx.arange(4096).reshape(64, 64)).astype({dtype})",
    "z": "h.astype(mx.float32) + 1j * weight",
    "spd": "(tanh(h) @ tanh(h).T + 3 * mx.eye(4)).astype({dtype})",
    "n": "(mx.arange(16).reshape(4, 4) % 5 + 1).astype({integer})",
    "m": "(mx.arange(16).reshape(4, 4) % 3 + 1).astype({integer})",
    "i": "order.astype(mx.uint32)",
    "b": "weight > 0",
    "k": "mx.random.key(3)",
}
FLOAT_OPERANDS = ("x", "y", "v", "w", "z", "spd")
FLOATS = [*["mx.float32"] * 3, *["mx.float16"] * 2, "mx.bfloat16", "mx.float64", "mx.complex64"]
INTEGERS = [f"mx.{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64)]
# Finite values on which many ops fail, forward or backward.
EXTREMES = ["0", "1", "-1", "-3", "{most}", "-{most}", "{most} ** 0.6", "1 / {most}"]
MOST = {"mx.float16": "6e4", "mx.float64": "1e308"}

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
REVERSE = {"grad", "value_and_grad", "vjp"}

PRELUDE = """\
import mlx.core as mx
import numpy as np
from mlx.core import tanh
softplus = mx.compile(lambda x: mx.logaddexp(x, 0), shapeless=True)
order = mx.array([2, 0, 3, 1])
mask = mx.triu(mx.full((4, 4), -mx.inf), 1)
weight = mx.sin(mx.arange(16.0)).reshape(4, 4)
gaps = mx.array([[0.5, float('nan'), 0.25, 0]] * 4)
mx.eval(mask, weight, gaps)
compile_step = mx.compile
masked = []  # results in which an Inf is meant
def parts(tree):
    return [tree] if isinstance(tree, mx.array) else [x for item in tree for x in parts(item)]
def fold(h, tree):
    for part in parts(tree):
        if part.dtype == mx.complex64:
            part = mx.real(part) * 0.5 + mx.imag(part) * 0.5
        flat = mx.sin(part).astype(mx.float32).flatten()
        flat = mx.concatenate([flat, mx.zeros(16 - flat.size % 16)])
        h = h + flat.reshape(-1, 4, 4).mean(0) / 4
    return h
"""

"""`mlxnan doctor`: what a bug report should say about this machine."""

import argparse
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan import checks, compat
from mlxnan.diagnose.saved_capture import versions
from mlxnan.graph import devices
from mlxnan.monitor import compile

SUMMARY = "print versions, the device, a self-check and the guard's overhead, for a bug report"
_ROUNDS, _STEPS = 15, 20
_WIDTH, _BATCH = 128, 64


def run(options: argparse.Namespace) -> int:
    """Print the facts, and return 2 if the self-check fails."""
    known = versions()
    # Each row is printed at once, so that a crash in a kernel leaves the rows before it.
    _row("mlxnan", known.get("mlxnan", "not installed"))
    _row("MLX", known["mlx"])
    _row("mlx-lm", known.get("mlx-lm", "not installed"))
    _row("numpy", np.__version__)
    _row("Python", known["python"])
    _row("OS", _system())
    _row("device", describe_device(compat.device_info()))
    _row("scan path", checks.scan_path())
    status = report_self_check(checks.self_check())
    try:
        _row("overhead", _overhead())
    except Exception as error:  # such as no C++ compiler for MLX's CPU kernels
        _row("overhead", f"not measured: {type(error).__name__}: {error}")
    return status


def report_self_check(check: checks.SelfCheck) -> int:
    """Print the self-check's row, and return the exit status."""
    _row("self-check", f"{'FAILED' if check.problems else 'passed'}, {check}")
    return 2 if check.problems else 0


def _row(label: str, text: str) -> None:
    # A compiler's error can quote paths, and these two hold the user's name.
    for folder, short in ((tempfile.gettempdir(), "$TMPDIR"), (Path.home(), "~")):
        text = text.replace(f"{folder}/", f"{short}/")
    print(f"{label:<12}{text}", flush=True)


def _system() -> str:
    mac = platform.mac_ver()[0]
    name = f"macOS {mac}" if mac else f"{platform.system()} {platform.release()}"
    return f"{name}, {platform.machine()}"


def describe_device(info: dict[str, Any]) -> str:
    """Return the default device's name, architecture and memory."""
    parts = [devices.device_name(mx.default_device())]
    parts += [str(info[key]) for key in ("device_name", "architecture") if key in info]
    if size := info.get("memory_size") or info.get("total_memory"):  # on Metal, and on CUDA
        parts.append(f"{size / 2**30:.0f} GiB")
    return ", ".join(parts)


def _step(layers: list[mx.array], x: mx.array) -> tuple[mx.array, list[mx.array]]:
    """Take one step of SGD. Its layers share kernels, which are slow to build on a CPU."""

    def loss(layers: list[mx.array]) -> mx.array:
        return mx.square(mx.tanh(x @ layers[0]) @ layers[1] - x).mean()

    value, gradients = mx.value_and_grad(loss)(layers)
    return value, [w - 0.01 * g for w, g in zip(layers, gradients, strict=True)]


def _seconds_per_step(step: Callable[..., Any], layers: list[mx.array], x: mx.array) -> float:
    start = time.perf_counter()
    for _ in range(_STEPS):
        loss, layers = step(layers, x)
        mx.eval(loss, layers)
    return (time.perf_counter() - start) / _STEPS


def _overhead() -> str:
    """Time a guard against `mx.compile`, in turns so that a busy machine slows both."""
    layers = [mx.random.normal((_WIDTH, _WIDTH)) / _WIDTH for _ in range(2)]
    x = mx.random.normal((_BATCH, _WIDTH))
    steps = mx.compile(_step), compile.compile(_step)
    rounds = [[_seconds_per_step(step, layers, x) for step in steps] for _ in range(1 + _ROUNDS)]
    del rounds[0]  # it traced, and built the kernels
    ratio = statistics.median(checked / plain for plain, checked in rounds)
    plain, checked = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
    return (
        f"{ratio:.2f}x: mlxnan.compile {checked:,.0f} us, mx.compile {plain:,.0f} us "
        f"(SGD step, MLP {_WIDTH}-{_WIDTH}-{_WIDTH}, batch {_BATCH})"
    )

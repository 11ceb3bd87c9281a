"""Compares the tail audit's chance per call with a count, for float16 Gumbel noise made by hand.

    python benchmarks/tails.py [CALLS]

The count runs the same step for CALLS calls, which takes some minutes on a CPU.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx

SHAPE = (8192, 8)
PHASES = ("forward", "backward")


def step(phase: str, low: float = 0) -> mx.array:
    u = mx.random.uniform(shape=SHAPE, dtype=mx.float16)
    noise = -mx.log(-mx.log(mx.maximum(u, low)))
    logits = mx.arange(SHAPE[1], dtype=mx.float16) / 4

    def gates(temperature: mx.array) -> mx.array:
        return mx.softmax(logits + noise * temperature, axis=-1)

    if phase == "forward":  # a temperature that has decayed to 0
        return gates(mx.array(0, mx.float16)).max()
    return mx.grad(lambda t: gates(t)[:, 0].astype(mx.float32).mean())(mx.array(1, mx.float16))


def audited(phase: str, low: float) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = ["-m", "mlxnan", "replay", "--json", str(report), __file__, phase, str(low)]
        subprocess.run([sys.executable, *command], capture_output=True, check=False)
        return [hazard["probability"] for hazard in json.loads(report.read_text())["hazards"]]


def main(calls: int) -> None:
    for phase in PHASES:
        (chance,), clamped = audited(phase, 0), audited(phase, 1e-4)
        failed = sum(not mx.isfinite(step(phase)).item() for _ in range(calls))
        ratio = f"{chance * calls / failed:.2f}" if failed else "unknown"
        print(
            f"{phase:8}  audit {chance:.3g}  counted {failed} of {calls:,} ({failed / calls:.3g})"
            f"  ratio {ratio}  hazards when clamped {len(clamped)}",
            flush=True,
        )


if __name__ == "__main__":
    mx.random.seed(0)
    if sys.argv[1:2] and sys.argv[1] in PHASES:
        mx.eval(step(sys.argv[1], float(sys.argv[2])))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 20_000)

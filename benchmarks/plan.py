"""Plans real models from one prompt, tries ten others, and times `run --plan` against a hand edit.

python benchmarks/plan.py [--rounds 5] [REPO...]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mlx.core as mx
from timing import ratio

PROGRAM = str(Path(__file__).with_name("half_models.py"))
REPOS = ["google/flan-t5-small", "google/flan-t5-base", "sentence-transformers/all-MiniLM-L6-v2"]
OTHERS = ["--prompts", *map(str, range(1, 11))]


def python(*words):
    return subprocess.run(
        [sys.executable, *words], check=True, capture_output=True, text=True
    ).stdout


def clock():
    """Return the children's CPU time, which other programs disturb less, or on a GPU wall time."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime if mx.default_device() == mx.cpu else time.perf_counter()


def outputs_of(folder, *words):
    """Return a run's outputs, the seconds of its model calls, and those of the whole process."""
    started = clock()
    python(*words, *OTHERS, "--save", path := f"{folder}/outputs.safetensors")
    whole = clock() - started
    outputs, metadata = mx.load(path, return_metadata=True)
    mx.eval(outputs)
    return outputs, float(metadata["seconds"]), whole


def error(outputs, reference):
    """Return the largest difference in an output, as a share of its largest value."""
    gaps = [mx.abs(outputs[key] - x).max() / mx.abs(x).max() for key, x in reference.items()]
    return mx.stack(gaps).max().item()


def measure(repo, rounds, folder):
    path = f"{folder}/plan.json"
    started = clock()
    text = python("-m", "mlxnan", "plan", "--out", path, PROGRAM, repo)
    print(f"{repo}, planned in {clock() - started:.0f} s")
    print(text.partition("  Next")[0], end="")
    models = json.loads(Path(path).read_bytes())["models"].values()
    kept = [name for model in models for name in model.get("float32", ())]
    planned = "-m", "mlxnan", "run", "--plan", path, PROGRAM, repo
    by_hand = PROGRAM, repo, "--by-hand", "--float32", *kept
    reference = outputs_of(folder, PROGRAM, repo, "--dtype", "float32")[0]
    runs = [[outputs_of(folder, *rival) for rival in (planned, by_hand)] for _ in range(rounds)]
    (outputs, *ours), (by_hands, *theirs) = (
        zip(*own, strict=True) for own in zip(*runs, strict=True)
    )
    print(f"  On ten other prompts: {error(outputs[0], reference):.2%} from float32", end="")
    print(f", and {error(by_hands[0], reference):.2%} by hand")
    calls, whole = map(ratio, ours, theirs)
    print(f"  Against the hand edit: {calls:.3f}x in the model, {whole:.3f}x as a process")
    print(f"  By hand: {min(theirs[0]):.1f} s and {min(theirs[1]):.1f} s\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repos", nargs="*", default=REPOS)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for repo in options.repos:
        with tempfile.TemporaryDirectory() as folder:
            measure(repo, options.rounds, folder)

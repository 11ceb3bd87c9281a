"""mlx-lm's commands on a real model: plain, under `bisect --no-strict`, and under `bisect`.

Each run is a whole process, so its time includes imports and loading, and its memory is the
peak resident size. Run it as `python benchmarks/lm.py [--model NAME] [--rounds N]`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download
from timing import ratio

WRAPPERS = {
    "plain": [],
    "--no-strict": ["-m", "mlxnan", "bisect", "--no-strict"],
    "strict": ["-m", "mlxnan", "bisect"],
}


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    printed: bytes


def run(command: list[str]) -> Run:
    start = time.perf_counter()
    with tempfile.TemporaryFile() as printed, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen([sys.executable, *command], stdout=printed, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        printed.seek(0), errors.seek(0)
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read().decode()}")
        megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        return Run(seconds, usage.ru_utime + usage.ru_stime, megabytes, printed.read())


def folder_of(model: str) -> str:
    """The folder of a model, which is downloaded if a name is given."""
    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])


def commands(model: str, folder: Path, tokens: int, steps: int) -> dict[str, list[str]]:
    texts = [{"text": f"{n} and {n} make {2 * n}."} for n in range(8)]
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, texts)))
    generate = f"generate --max-tokens {tokens} --seed 0 --verbose False --ignore-chat-template"
    generate_words = [*generate.split(), "--model", model, "--prompt", "Once upon a time"]
    lora = f"lora --train --iters {steps} --batch-size 1 --num-layers 4 --max-seq-length 16"
    places = "--model", model, "--data", str(folder), "--adapter-path", str(folder / "adapter")
    return {
        "generate, greedy": generate_words,
        "generate, top-p": [*generate_words, "--temp", "0.8", "--top-p", "0.9"],
        "lora": [*lora.split(), *places],
    }


def compare(name: str, words: list[str], rounds: int) -> None:
    rivals = [[*wrapper, "-m", "mlx_lm", *words] for wrapper in WRAPPERS.values()]
    run(rivals[0])  # builds the kernels
    runs = list(zip(*[[run(rival) for rival in rivals] for _ in range(rounds)], strict=True))
    if words[0] == "generate" and len({each.printed for own in runs for each in own}) > 1:
        sys.exit(f"{name}: the text differs")
    for label, own in zip(WRAPPERS, runs, strict=True):
        columns = [
            f"{statistics.median(r[i] for r in own):7.1f} {unit} "
            f"{ratio([r[i] for r in own], [r[i] for r in runs[0]]):.2f}x"
            for i, unit in enumerate(("s", "CPU s", "MB"))
        ]
        print(f"{name:17} {label:12}", *columns, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    model = folder_of(options.model)
    with tempfile.TemporaryDirectory() as folder:
        for name, words in commands(model, Path(folder), options.tokens, options.steps).items():
            compare(name, words, options.rounds)


if __name__ == "__main__":
    main()

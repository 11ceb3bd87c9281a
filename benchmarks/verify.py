"""mlx-lm's generation in bfloat16 and in 4 bits: plain, and under `bisect --verify`.

Each run is a whole process, and any finding ends the benchmark. Run it as
`python benchmarks/verify.py [--model NAME] [--tokens N] [--rounds N]`.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from lm import folder_of, run
from timing import ratio


def compare(name: str, model: str, tokens: int, rounds: int, report: Path) -> None:
    words = ["-m", "mlx_lm", "generate", "--model", model, "--verbose", "False"]
    words += ["--prompt", "Tell me a long story about a lighthouse keeper.", "--max-tokens"]
    run([*words, "2"])  # builds the kernels
    rivals = [[], ["-m", "mlxnan", "bisect", "--verify", "--json", str(report)]]
    times = [[run([*rival, *words, str(tokens)]) for rival in rivals] for _ in range(rounds)]
    if len({each.printed for pair in times for each in pair}) > 1:
        sys.exit(f"{name}: the text differs")
    plain, verified = zip(*times, strict=True)
    for i, unit in enumerate(("s", "CPU s", "MB")):
        own, baseline = ([each[i] for each in runs] for runs in (verified, plain))
        print(f"{name:9} {statistics.median(own):7.1f} {unit:5} {ratio(own, baseline):.2f}x")
    found = json.loads(report.read_text())
    print(f"{name:9}", found["verified"], *found["notes"], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    model = folder_of(options.model)
    with tempfile.TemporaryDirectory() as folder:
        quantized, report = str(Path(folder, "4bit")), Path(folder, "report.json")
        run(["-m", "mlx_lm", "convert", "--hf-path", model, "--mlx-path", quantized, "-q"])
        for name, path in ("bfloat16", model), ("4 bits", quantized):
            compare(name, path, options.tokens, options.rounds, report)


if __name__ == "__main__":
    main()

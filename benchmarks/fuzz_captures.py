"""Feeds the capture loader damaged captures, under a cap on time and memory.

    python benchmarks/fuzz_captures.py [--cases N] [--replay] [CAPTURE ...]

Each case edits the JSON or the tensor file and then mends the digests, so that the edit reaches the
parser. It must open or be refused with a ValueError. `--replay` also diagnoses what opens.
"""

import argparse
import hashlib
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
SECONDS, BYTES = 20, 4 << 30


def damage(path: Path, rng: random.Random) -> None:
    from captures.mutating import mutated, rewrite

    if rng.random() < 0.8:
        rewrite(path, lambda document: mutated(document, rng))
        return
    tensors = bytearray((path / "arrays.safetensors").read_bytes())
    header = 8 + int.from_bytes(tensors[:8], "little")
    for _ in range(rng.randrange(1, 4)):
        tensors[rng.randrange(header)] = rng.choice(b'0123456789-",[]{}FIU\x00\xff')
    del tensors[rng.choice([len(tensors), rng.randrange(len(tensors))]) :]
    (path / "arrays.safetensors").write_bytes(tensors)
    digest = hashlib.sha256(tensors).hexdigest()
    rewrite(path, lambda document: document.update(arrays_sha256=digest))


def outcome(path: Path, replay: bool) -> str:
    import mlxnan

    stage = "refused"
    try:
        capture = mlxnan.load(path)
        stage = "opened, but does not run"
        if replay:
            str(capture.replay(compile=False))
    except ValueError as error:
        return stage if "capture" in str(error) and "\n" not in str(error) else f"BAD {error!r}"
    except Exception as error:
        return f"BAD {error!r}"[:200]
    return "replayed" if replay else "opened"


def work(options: argparse.Namespace) -> None:
    sys.path.insert(0, str(TESTS))
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    for seed in range(options.start, options.cases):
        rng, path = random.Random(seed), Path(options.folder, "capture")
        shutil.copytree(rng.choice(options.captures), path, dirs_exist_ok=True)
        damage(path, rng)
        signal.alarm(SECONDS)
        print(outcome(path, options.replay), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    kept = sorted(path.parent for path in TESTS.glob("captures/format*/*/capture.json"))
    parser.add_argument("captures", nargs="*", default=kept)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--replay", action="store_true")
    parser.add_argument("--start", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.start is not None:
        work(options)
        return 0
    outcomes: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        while len(outcomes) < options.cases:
            command = [sys.executable, *sys.argv, f"--start={len(outcomes)}", f"--folder={folder}"]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
            outcomes += done.stdout.splitlines()
            if done.returncode:
                outcomes.append(f"BAD status {done.returncode} at seed {len(outcomes)}")
    for name, count in Counter(outcomes).most_common():
        print(f"{count:>7,}  {name}")
    return any(name.startswith("BAD") for name in outcomes)


if __name__ == "__main__":
    sys.exit(main())

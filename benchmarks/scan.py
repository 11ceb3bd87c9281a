"""The cost of a healthy scan, against one numpy pass and against the hand-written check.

Run `python benchmarks/scan.py`.
"""

import platform
import statistics

import mlx.core as mx
import numpy as np
from timing import interleave, ratio

from mlxnan.checks import nonfinite, scan_path
from mlxnan.checks.dtypes import FORMATS, dtype_name

VALUES = 8_000_000
MLP = [(64, 32), (64,), (1, 64), (1,)]
LLAMA_LAYER = [(128, 128)] * 4 + [(256, 128)] * 3 + [(128,)] * 2
LLAMA = [*LLAMA_LAYER * 4, (512, 128), (512, 128), (128,)]


def by_hand(arrays: list[mx.array]) -> bool:
    return bool(mx.stack([mx.isfinite(array).all() for array in arrays]).all().item())


def large_array_row(dtype: mx.Dtype) -> str:
    with mx.stream(mx.cpu):
        array = mx.random.normal((VALUES,)).astype(dtype)
    integers = np.frombuffer(memoryview(array), FORMATS[dtype].signed)
    # A GPU has no float64, so there is no hand-written check to time on it.
    device = mx.cpu if dtype == mx.float64 else mx.default_device()

    def hand_written() -> bool:
        with mx.stream(device):
            return by_hand([array])

    # The slow rival takes turns of its own: it would empty the cache and so flatter the scan.
    base, scan = interleave([integers.max, lambda: nonfinite([array])], calls=5)
    hand_base, hand = interleave([integers.max, hand_written], calls=1)
    took = statistics.median(scan)
    return (
        f"| {dtype_name(dtype)} | {took * 1e3:.2f} ms | {array.nbytes / took / 1e9:.0f} GB/s "
        f"| {ratio(scan, base):.2f}x | {ratio(hand, hand_base):.0f}x |"
    )


def adam_state_row(name: str, shapes: list[tuple[int, ...]], calls: int) -> str:
    """Weights and their two moments, with the loss, the learning rate and the step count."""
    arrays = [mx.random.normal(shape) for shape in [*shapes * 3, (), ()]]
    arrays.append(mx.array(1, mx.uint64))
    scan, hand = interleave([lambda: nonfinite(arrays), lambda: by_hand(arrays)], calls)
    took = statistics.median(scan) * 1e6
    return (
        f"| {name} | {len(arrays)} | {sum(array.nbytes for array in arrays) / 1e3:,.0f} kB "
        f"| {took:.0f} us | {took / len(arrays):.1f} us | {ratio(hand, scan):.0f}x |"
    )


def main() -> None:
    versions = f"mlx {mx.__version__}, numpy {np.__version__}"
    print(f"{scan_path()} path, {platform.machine()}, {versions}\n")
    print("| 8M values | Scan | Rate | Scan / `numpy.max` | `isfinite` / `numpy.max` |")
    print("|---|---|---|---|---|")
    for dtype in FORMATS:
        print(large_array_row(dtype))
    print("\n| Adam state of | Arrays | Size | Scan | Per array | `isfinite` / scan |")
    print("|---|---|---|---|---|---|")
    print(adam_state_row("MLP 32-64-1", MLP, calls=100))
    print(adam_state_row("llama, 4 layers, hidden 128", LLAMA, calls=5))


if __name__ == "__main__":
    main()

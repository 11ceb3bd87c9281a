"""A stand-in for `mx.fast.metal_kernel` that runs the text MLX generates on the CPU.

Everything above that function is the real thing: the sources, the launch and the decoding.
"""

import ctypes
import importlib.util
import random
import sys

import mlx.core as mx
import numpy as np
from checks.building import KernelError, build
from checks.lint import address_space_problems, text_problems

# Around every buffer. It reads as a NaN in each float dtype, and as a huge index.
FENCE = b"\xff\x7f" * 64

_real_metal_kernel = mx.fast.metal_kernel


def why_unavailable():
    """A reason to skip emulation, or None. With the dev extra on Linux, a missing g++ fails."""
    if sys.platform != "linux":
        return "the emulator needs Linux and g++"
    if tuple(map(int, mx.__version__.split(".")[:2])) < (0, 32):
        return "before 0.32, MLX cannot generate a kernel's source without Metal"
    if importlib.util.find_spec("clang") is None:
        return "the emulator needs libclang, from the dev extra"
    return None


def generated_text(kernel, inputs, options):
    """The source that MLX would hand to Metal. Only an export gives it without a GPU."""
    events = []
    mx.export_function(events.append, lambda *arrays: kernel(inputs=arrays, **options), *inputs)
    (event,) = [event for event in events if event.get("name") == "CustomKernel"]
    (text,) = [a for a in event["arguments"] if isinstance(a, str) and "[[kernel]]" in a]
    return text


class Emulator:
    def __init__(self, folder):
        self.folder = folder
        self.libraries = {}
        self.launched = []  # the text of each launch
        self.copied_bytes = 0  # MLX copies each input that is not row-contiguous
        self.seeds = random.Random(0)

    def metal_kernel(self, **definition):
        kernel = _real_metal_kernel(**definition)

        def call(*, inputs, **options):
            return [self.run(generated_text(kernel, inputs, options), inputs, options)]

        return call

    def run(self, text, inputs, options):
        (threads, *grid), (group_size, *group) = options["grid"], options["threadgroup"]
        if grid + group != [1, 1, 1, 1] or threads == 0 or threads % group_size:
            raise KernelError("the grid must be one-dimensional, and of whole groups")
        if not all(array.size for array in inputs):
            raise KernelError("an empty array has no buffer")
        (shape,), (dtype,) = options["output_shapes"], options["output_dtypes"]
        output = mx.full(shape, options.get("init_value", 0x5A5A5A5A), dtype)
        buffers = [_fenced(array) for array in [*inputs, output]]
        addresses = (ctypes.c_void_p * len(buffers))(*(b.ctypes.data + len(FENCE) for b in buffers))
        self.launched.append(text)
        self.copied_bytes += sum(a.nbytes for a in inputs if not memoryview(a).c_contiguous)
        seed = self.seeds.getrandbits(31)
        if problem := self.library(text).launch(addresses, threads // group_size, group_size, seed):
            raise KernelError(problem.decode())
        return mx.array(_unfenced(buffers[-1])).view(dtype).reshape(shape)

    def library(self, text):
        if text not in self.libraries:
            if problems := text_problems(text) or address_space_problems(text):
                raise KernelError("; ".join(problems))
            path = self.folder / f"kernel{len(self.libraries)}.so"
            build(text, path)
            self.libraries[text] = ctypes.CDLL(str(path))
            self.libraries[text].launch.restype = ctypes.c_char_p
        return self.libraries[text]


def _fenced(array):
    """A row-major copy, as MLX gives a kernel, between two fences."""
    return np.frombuffer(FENCE + memoryview(array).tobytes() + FENCE, np.uint8).copy()


def _unfenced(buffer):
    if not buffer[: len(FENCE)].tobytes() == buffer[-len(FENCE) :].tobytes() == FENCE:
        raise KernelError("a write outside the output")
    return buffer[len(FENCE) : -len(FENCE)]

"""Building the Metal kernels from their sources, and launching them."""

from functools import cache
from importlib import resources
from typing import Any

import mlx.core as mx

from mlxnan.checks.dtypes import FORMATS, dtype_name

# Metal has 31 buffer slots, and MLX does not check that a custom kernel fits them.
FLAG_SLOTS = 24
GROUP_SIZE = 256
MAX_GROUPS = 1024
VALUES_PER_THREAD = 16

# For each kernel, the names of its inputs and the length of its output.
_SIGNATURES = {
    "flags": ([*(f"values{slot}" for slot in range(FLAG_SLOTS)), "counts"], FLAG_SLOTS),
    "statistics": (["values", "counts"], 6),
    "indices": (["values", "limits", "counts"], 1),
}


def launch(name: str, inputs: list[mx.array], size: int) -> mx.array:
    """The lazy output of a kernel whose longest loop covers `size` elements, at least one."""
    groups = min(MAX_GROUPS, -(-size // (GROUP_SIZE * VALUES_PER_THREAD)))
    (output,) = kernel(name, inputs[0].dtype)(
        inputs=inputs,
        grid=(groups * GROUP_SIZE, 1, 1),
        threadgroup=(GROUP_SIZE, 1, 1),
        output_shapes=[(_SIGNATURES[name][1],)],
        output_dtypes=[mx.uint32],
        init_value=0,
    )
    return output


@cache
def kernel(name: str, dtype: mx.Dtype) -> Any:
    headers = [f"{dtype_name(dtype)}.h", "classify.h"] if dtype in FORMATS else []
    return mx.fast.metal_kernel(
        # Before 0.32, MLX confuses two kernels that share a name but not their dtypes.
        name=f"mlxnan_{name}_{dtype_name(dtype)}",
        input_names=_SIGNATURES[name][0],
        output_names=["result"],
        header="".join(read_source(header) for header in headers),
        source=read_source(f"{name}.metal"),
        atomic_outputs=True,
    )


def read_source(file: str) -> str:
    return (resources.files("mlxnan.checks") / "kernels" / file).read_text(encoding="ascii")

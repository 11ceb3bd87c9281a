"""Packed weights, read as the values that a model computes with."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.scanning.tensors import E4M3, E8M0, Decode, Tensor, Values, float4_pairs

CONFIG = "config.json"

# The packed bytes for each uint8 scale tell these modes apart, with or without a config.
_FLOAT_MODES: dict[int, tuple[str, int, Decode, Values]] = {
    8: ("nvfp4", 16, float4_pairs, E4M3),
    16: ("mxfp4", 32, float4_pairs, E8M0),
    32: ("mxfp8", 32, E4M3.take, E8M0),
}
_PACKED_BYTES = {"uint32": 4, "uint8": 1}


class _Undecodable(Exception):
    """The tensor is scanned as stored. Its scales are tensors too, so they are still checked."""


class Config:
    """The quantization settings in a folder, read only if a weight needs them."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / CONFIG

    @cached_property
    def _fields(self) -> Any:
        return json.loads(self._path.read_bytes())

    def group_size_and_bits(self, layer: str) -> tuple[int, int]:
        """Return a layer's own settings, or else the model's."""
        try:
            settings = self._fields.get("quantization") or self._fields["quantization_config"]
            if isinstance(settings.get(layer), dict):
                settings = settings | settings[layer]
            return int(settings["group_size"]), int(settings["bits"])
        except (AttributeError, FileNotFoundError, KeyError, TypeError) as error:
            raise _Undecodable(f"no {CONFIG} gives the group size and bits") from error
        except (OSError, OverflowError, ValueError) as error:
            raise _Undecodable(f"{CONFIG} cannot be read ({error})") from error


def as_computed(tensor: Tensor, others: Mapping[str, Tensor], config: Config) -> Tensor:
    """Return `tensor` dequantized if `others` has its scales, and else as it is."""
    try:
        decoded = _dequantized(tensor, others, config)
    except _Undecodable as error:
        return replace(tensor, caveat=f"not dequantized, because {error}")
    if tensor.name.endswith(("qweight", "weight_packed")):  # AWQ, GPTQ and compressed-tensors
        return replace(tensor, caveat="not dequantized, because the packing is not MLX's")
    stem = tensor.name.removesuffix("weight")
    factors = f"{stem}global_scale", f"{stem}weight_scale", f"{stem}weight_scale_inv"
    if stem != tensor.name and any(name in others for name in factors):
        return replace(decoded, caveat="a separate scale was not applied")
    return decoded


def _dequantized(tensor: Tensor, others: Mapping[str, Tensor], config: Config) -> Tensor:
    # "blocks" is the name in gpt-oss checkpoints, which mlx-lm loads as they are.
    stem = tensor.name.removesuffix("weight" if tensor.dtype == "uint32" else "blocks")
    scales = others.get(f"{stem}scales")
    if tensor.dtype not in _PACKED_BYTES or stem == tensor.name or not scales or not tensor.size:
        return tensor
    nbytes = tensor.size * _PACKED_BYTES[tensor.dtype]
    rows = scales.shape[:-1]
    if not (scales.shape and scales.size) or tensor.shape[: len(rows)] != rows:
        raise _Undecodable("the shape of the scales does not fit")
    group_bytes = nbytes / scales.size
    if scales.dtype == "uint8" and group_bytes in _FLOAT_MODES:
        return _float_mode(tensor, scales, int(group_bytes))
    biases = others.get(f"{stem}biases")
    if tensor.dtype != "uint32" or biases is None or biases.shape != scales.shape:
        raise _Undecodable("the scales and biases fit no known mode")
    group_size, bits = config.group_size_and_bits(stem.removesuffix("."))
    if group_size * bits != 8 * group_bytes:
        raise _Undecodable(f"the shapes do not fit the group size and bits in {CONFIG}")
    return _affine(tensor, scales, biases, group_size, bits)


def _float_mode(weight: Tensor, scales: Tensor, group_bytes: int) -> Tensor:
    mode, group_size, decode, scale_table = _FLOAT_MODES[group_bytes]

    def read(length: int) -> Iterator[Values]:
        groups = length // group_size
        packed = weight.read(groups * group_bytes // _PACKED_BYTES[weight.dtype])
        for codes, scale in zip(packed, scales.read(groups), strict=True):
            levels = decode(codes.view(np.uint8)).reshape(-1, group_size)
            yield (levels * scale_table.take(scale)[:, None]).reshape(-1)

    return Tensor(weight.name, mode, _full_shape(scales, group_size), read)


def _affine(weight: Tensor, scales: Tensor, biases: Tensor, group_size: int, bits: int) -> Tensor:
    words = group_size * bits // 32

    def decode(packed: Values, scale: Values, bias: Values) -> Any:
        # In float32, so that a value too large for float16 shows as what it is.
        factors = (mx.array(x.astype(np.float32).reshape(-1, 1)) for x in (scale, bias))
        codes = mx.array(packed.astype(np.uint32).reshape(-1, words))
        return mx.dequantize(codes, *factors, group_size=group_size, bits=bits)

    def read(length: int) -> Iterator[Values]:
        groups = length // group_size
        parts = weight.read(groups * words), scales.read(groups), biases.read(groups)
        return (np.asarray(decode(*run)).reshape(-1) for run in zip(*parts, strict=True))

    try:
        mx.quantize(mx.zeros((1, group_size)), group_size, bits)  # only to have them validated
    except ValueError as error:
        raise _Undecodable(f"this MLX lacks {bits} bits in groups of {group_size}") from error
    return Tensor(weight.name, f"{bits}-bit affine", _full_shape(scales, group_size), read)


def _full_shape(scales: Tensor, group_size: int) -> tuple[int, ...]:
    return (*scales.shape[:-1], scales.shape[-1] * group_size)

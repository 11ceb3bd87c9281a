import hashlib
import json
import zlib
from math import nan

import mlx.core as mx
import numpy as np
import pytest
from scanning.writers import write_gguf, write_safetensors
from support import needs_mlx

from mlxnan.scanning import gguf_file
from mlxnan.scanning.tensors import RUN

PARTS = ["fc.weight", "fc.scales", "fc.biases"]


def weights(rows=4):
    return mx.random.normal((2, rows, 192), key=mx.random.key(0))


def save(folder, parts, quantization=None):
    """Each part in a shard of its own, as can happen at the end of a shard."""
    for n, (name, part) in enumerate(zip(PARTS, parts, strict=False)):
        mx.save_safetensors(str(folder / f"model-{n}"), {name: part})
    if quantization:
        (folder / "config.json").write_text(json.dumps({"quantization": quantization}))
    return folder


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
def test_affine_weights_agree_with_mlx(tmp_path, scan, bits):
    packed, scales, biases = mx.quantize(weights(rows=700), 32, bits)
    exact = mx.dequantize(packed, scales, biases, 32, bits)
    scales[1, 699, 2] = nan
    settings = {"group_size": 64, "bits": 4, "fc": {"group_size": 32, "bits": bits}}
    done = scan(save(tmp_path, (packed, scales, biases), settings))
    w = done.tensors["fc.weight"]
    assert exact.size > RUN and done.tensors["fc.scales"].first_bad == [1, 699, 2]
    assert (w.shape, w.nan, w.first_bad, w.caveat) == ([2, 700, 192], 32, [1, 699, 64], None)
    assert (w.finite_min, w.finite_max) == (exact.min().item(), exact.max().item())


def test_overflow_that_the_scales_do_not_show(tmp_path, scan):
    parts = mx.full((1, 8), 15, mx.uint32), mx.array([[5000]], mx.float16), mx.zeros((1, 1))
    done = scan(save(tmp_path, parts, {"group_size": 64, "bits": 4}))
    assert [name for name, t in done.tensors.items() if t.overflows_float16] == ["fc.weight"]


@pytest.mark.parametrize(
    "config",
    [
        None,
        "{",
        "[]",
        '{"quantization": {"group_size": Infinity, "bits": 4}}',
        '{"quantization": {"group_size": 64, "bits": 8}}',
        '{"quantization": {"group_size": 16, "bits": 16}}',
    ],
)
def test_without_usable_settings_the_scales_are_still_checked(tmp_path, scan, config):
    packed, scales, biases = mx.quantize(weights())
    biases[0, 0, 0] = nan
    if config:
        (tmp_path / "config.json").write_text(config)
    done = scan(save(tmp_path, (packed, scales, biases)))
    assert done.status == 1 and done.tensors["fc.weight"].overflows_float16 is None
    assert done.out[-2].startswith("float16 overflow is unknown for 1 tensor: not dequantized")


@needs_mlx("0.29.4", "these modes")
@pytest.mark.parametrize(("mode", "group"), [("mxfp4", 32), ("mxfp8", 32), ("nvfp4", 16)])
def test_float_modes_need_no_config(tmp_path, scan, mode, group):
    packed, scales = mx.quantize(weights(rows=700), mode=mode)
    exact = mx.dequantize(packed, scales, mode=mode, dtype=mx.float32)
    scales[1, 699, 2] = 255
    w = scan(save(tmp_path, (packed, scales))).tensors["fc.weight"]
    assert (w.dtype, w.nan, w.first_bad) == (mode, group, [1, 699, 2 * group])
    assert (w.finite_min, w.finite_max) == (exact.min().item(), exact.max().item())


@needs_mlx("0.29.4", "mxfp8")
def test_a_nan_among_the_codes_of_mxfp8(tmp_path, scan):
    packed, scales = mx.quantize(weights(), mode="mxfp8")
    packed[0, 1, 2] = 0x7F00
    assert scan(save(tmp_path, (packed, scales))).tensors["fc.weight"].first_bad == [0, 1, 9]


def test_blocks_and_scales_as_in_gpt_oss(tmp_path, scan):
    tensors = {
        "up_blocks": ("U8", [1, 2, 16], b"\x70" * 32),
        "up_scales": ("U8", [1, 2], bytes([127 + 20, 255])),
    }
    w = scan(write_safetensors(tmp_path / "a.safetensors", tensors)).tensors["up_blocks"]
    assert (w.shape, w.first_bad, w.finite_max) == ([1, 64], [0, 32], 6 * 2**20)


def test_the_range_of_scaled_float8_is_not_claimed(tmp_path, scan):
    tensors = {"a.weight": ("F8_E4M3", [1], b"\x7e"), "a.weight_scale_inv": ("F16", [], b"\0\x7b")}
    done = scan(write_safetensors(tmp_path / "a.safetensors", tensors))
    assert done.status == 0 and done.tensors["a.weight"].overflows_float16 is None


# Each checksum is of the values that llama.cpp's `gguf` package, 0.19.0, gives for the same bytes.
@pytest.mark.parametrize(
    ("kind", "name", "block", "nbytes", "checksum"),
    [
        (2, "Q4_0", 32, 18, 0x144D609E),
        (3, "Q4_1", 32, 20, 0x24C6D24D),
        (6, "Q5_0", 32, 22, 0x9A4CE6C7),
        (7, "Q5_1", 32, 24, 0x41B2BC05),
        (8, "Q8_0", 32, 34, 0xA687AA6B),
        (10, "Q2_K", 256, 84, 0xF7DBFDF7),
        (11, "Q3_K", 256, 110, 0x312A7118),
        (12, "Q4_K", 256, 144, 0x1AA5113D),
        (13, "Q5_K", 256, 176, 0x5E60460F),
        (14, "Q6_K", 256, 210, 0x73B2D32C),
        (20, "IQ4_NL", 32, 18, 0x8942D638),
        (23, "IQ4_XS", 256, 136, 0x73304C30),
        (39, "MXFP4", 32, 17, 0xBC270669),
        (40, "NVFP4", 64, 36, 0x45EDBEC0),
    ],
)
def test_gguf_blocks_decode_as_in_llama_cpp(tmp_path, kind, name, block, nbytes, checksum):
    content = hashlib.shake_128(name.encode()).digest(4 * nbytes)
    (tensor,) = gguf_file.contents(write_gguf(tmp_path / "a.gguf", kind, [2, 2 * block], content))
    with np.errstate(all="ignore"):
        values = np.nan_to_num(np.concatenate(list(tensor.read(3 * block)))) + 0
    assert (tensor.dtype, zlib.crc32(values.astype("<f4").tobytes())) == (name, checksum)


@pytest.mark.parametrize(
    ("kind", "block", "shape", "first_bad"),
    [
        (8, b"\x00\x7e" + bytes(32), [2, 32], [1, 0]),
        (14, bytes(208) + b"\x00\x7e", [1, 512], [0, 256]),
        (16, b"\x00\x7e" + bytes(64), [1, 512], [0, 1]),
        (29, bytes(53) + b"\xe0\x00\x70", [1, 512], [0, 1]),
        (35, bytes(64) + b"\x00\x7e", [1, 512], [0, 1]),
    ],
    ids=["Q8_0", "Q6_K", "IQ2_XXS", "IQ1_M", "TQ2_0"],
)
def test_a_nan_scale_in_a_gguf_block(tmp_path, scan, kind, block, shape, first_bad):
    done = scan(write_gguf(tmp_path / "a.gguf", kind, shape, bytes(len(block)) + block))
    w = done.tensors["w"]
    assert (done.status, done.err, w.first_bad) == (1, [], first_bad)
    assert w.nan and (w.caveat is not None) == (kind > 14)

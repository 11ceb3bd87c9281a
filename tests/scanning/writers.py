"""Files with dtypes that MLX cannot save."""

import json
import struct


def write_safetensors(path, tensors):
    """`tensors` maps names to (dtype, shape, bytes)."""
    header, data = {}, b""
    for name, (dtype, shape, content) in tensors.items():
        offsets = [len(data), len(data) + len(content)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += content
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def write_gguf(path, kind, shape, content, alignment=32):
    """One tensor, called `w`."""
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, 1)
    header += struct.pack("<Q17sII", 17, b"general.alignment", 4, alignment)
    header += struct.pack(f"<Q1sI{len(shape)}QIQ", 1, b"w", len(shape), *shape[::-1], kind, 0)
    path.write_bytes(header + bytes(-len(header) % alignment) + content)
    return path

"""Every way to evaluate an array, by the name in MLX's API that it reaches. `x` is a scalar."""

READS = {
    "eval": ["mx.eval(x)", "mx.eval({'a': [x], 'b': None})"],
    "array.item": ["x.item()"],
    "array.tolist": ["x.tolist()"],
    "array.__bool__": ["bool(x)", "not x"],
    "array.__int__": ["int(x)"],
    "array.__float__": ["float(x)"],
    "array.__complex__": ["complex(x)"],
    "array.__index__": ["'abcdefgh'[x]"],
    "array.__repr__": ["repr(x)", "str(x)", "print(x, file=io.StringIO())", "str([x])"],
    "array.__format__": ["f'{x:.1f}'", "f'{x}'"],
    "array.__bytes__": ["x.__bytes__()"],
    "array.__dlpack__": ["np.from_dlpack(x)"],
    "array.__getstate__": ["pickle.loads(pickle.dumps(x)).item()"],
    "array.__array__": [
        *("np.array(x)", "np.asarray(x)", "np.array(x, np.float64)", "np.array([x, x])"),
        *("np.exp(x)", "np.mean([x])", "np.ones(2) + x", "memoryview(x).tobytes()"),
    ],
}

# The file's suffix, and the call. Each file loads as `x`, alone or under the name "w".
SAVES = {
    "save": ("npy", "mx.save(file, x)"),
    "savez": ("npz", "mx.savez(file, w=x)"),
    "savez_compressed": ("npz", "mx.savez_compressed(file, w=x)"),
    "save_safetensors": ("safetensors", "mx.save_safetensors(file, {'w': x})"),
    "save_gguf": ("gguf", "mx.save_gguf(file, {'w': x})"),
}

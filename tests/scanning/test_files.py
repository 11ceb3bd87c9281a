import tracemalloc
from math import inf, nan

import mlx.core as mx
import numpy as np
import pytest
from scanning.writers import write_gguf, write_safetensors
from support import python

from mlxnan.cli import main
from mlxnan.scanning.tensors import RUN

SAVERS = {
    "w.safetensors": lambda path, x: mx.save_safetensors(path, {"w": x}),
    "w.gguf": lambda path, x: mx.save_gguf(path, {"w": x}, {"words": ["a", "b"], "n": mx.ones(3)}),
    "w.npy": mx.save,
    "w.npz": lambda path, x: mx.savez(path, w=x),
    "compressed.npz": lambda path, x: mx.savez_compressed(path, w=x),
}
every_format = pytest.mark.parametrize("name", SAVERS)


def save(folder, name, array):
    SAVERS[name](str(folder / name), array)
    return folder / name


@every_format
def test_figures_add_up_over_runs(tmp_path, scan, name):
    x = mx.zeros((3, RUN - 5))
    x[0, 0], x[1, 7], x[2, 1], x[2, 2], x[2, -2], x[2, -1] = -3, inf, nan, nan, 70000, -inf
    done = scan(save(tmp_path, name, x))
    assert (done.status, done.err, done.json["found"]) == (1, [], True)
    assert done.out == [
        str(tmp_path / name),
        f"  w: float32 [3, {RUN - 5}]; 2 NaN, 1 +inf, 1 -inf, first at [1, 7]; "
        "finite from -3 to 70,000; would overflow float16",
        "NaN or Inf in 1 of 1 tensor; 1 would overflow float16",
    ]


@every_format
def test_overflow_alone_is_clean_whatever_the_file_is_called(tmp_path, scan, name):
    save(tmp_path, name, mx.array([1e5])).rename(tmp_path / f"模型 é {name.upper()}")
    done = scan(tmp_path)
    assert done.status == 0 and "would overflow float16" in done.out[1]


@every_format
def test_a_file_cut_anywhere_gets_one_line(tmp_path, scan, name):
    path = save(tmp_path, name, mx.arange(16.0))
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 7), len(whole) - 1]:
        path.write_bytes(whole[:length])
        done = scan(path)
        assert (done.status, done.out, len(done.err)) == (2, [], 1), length
        assert done.json["errors"][0]["file"] == str(path)


@every_format
def test_memory_is_less_than_one_tensor(tmp_path, scan, name):
    x = mx.ones((32, RUN))
    path, size = save(tmp_path, name, x), x.nbytes
    del x
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    tracemalloc.start()
    status = scan(path).status
    peak = tracemalloc.get_traced_memory()[1] + mx.get_peak_memory() - before
    tracemalloc.stop()
    assert status == 0 and peak < size / 3


@pytest.mark.parametrize("name", ["w.safetensors", "w.npy", "w.npz"])
def test_bfloat16_as_mlx_saves_it(tmp_path, scan, name):
    x = mx.array([[1, 2.0**100, 3], [nan, 5, 6]], mx.bfloat16).T
    w = scan(save(tmp_path, name, x)).tensors["w"]
    assert (w.dtype, w.first_bad, w.finite_max) == ("bfloat16", [0, 1], 2.0**100)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", ">f2", ">f4", "<f8", ">f8", "g", ">c8", "c16"])
def test_numpy_dtypes_and_orders(tmp_path, scan, dtype, order):
    top = float(min(np.finfo(dtype).max, np.float64(1e300)))
    np.save(tmp_path / "w.npy", np.array([[-1, top, -inf], [nan, 2, 3]], dtype, order=order))
    w = scan(tmp_path).tensors["w"]
    assert (w.nan, w.posinf, w.neginf, w.first_bad) == (1, 0, 1, [0, 2])
    assert (w.finite_min, w.finite_max) == (-1, top)


def test_odd_members_of_an_npz(tmp_path, scan):
    records = np.array([(1, [0, 0]), (2, [0, nan])], [("id", ">i4"), ("é", "f8", 2)])
    odd = {"empty": np.ones((0, 3)), "scalar": nan, "text": ["a"], "mask": [True], "r": records}
    np.savez(tmp_path / "a.npz", **odd)
    done = scan(tmp_path)
    assert (done.status, done.err) == (1, [])
    bad = {name: t.first_bad for name, t in done.tensors.items() if t.first_bad is not None}
    assert bad == {"scalar": [], "r.é": [1, 1]} and len(done.tensors) == 6


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_objects_are_skipped_and_never_unpickled(tmp_path, scan):
    np.savez(tmp_path / "a.npz", w=np.ones(2), meta=np.array([MakesAFile(tmp_path / "ran")]))
    done = scan(tmp_path)
    assert done.status == 2 and "skipped meta: holds Python objects" in done.err[0]
    assert done.out == ["no NaN or Inf in 1 tensor; 1 skipped"]
    assert not (tmp_path / "ran").exists()


def test_a_second_array_in_an_npy_is_not_called_clean(tmp_path, scan):
    with open(tmp_path / "a.npy", "wb") as file:
        np.save(file, [1.0])
        np.save(file, [nan])
    assert scan(tmp_path).status == 2


@pytest.mark.parametrize(
    ("dtype", "nans", "infs", "low", "high"),
    [
        ("F8_E4M3", 2, 0, -448, 448),
        ("F8_E5M2", 6, 1, -57344, 57344),
        ("F8_E4M3FNUZ", 1, 0, -240, 240),
        ("F8_E5M2FNUZ", 1, 0, -57344, 57344),
        ("F8_E8M0", 1, 0, 2.0**-127, 2.0**127),
    ],
)
def test_every_float8(tmp_path, scan, dtype, nans, infs, low, high):
    tensors = {"w": (dtype, [256], bytes(range(256)))}
    w = scan(write_safetensors(tmp_path / "a.safetensors", tensors)).tensors["w"]
    assert (w.nan, w.posinf, w.neginf, w.finite_min, w.finite_max) == (nans, infs, infs, low, high)


def test_an_unknown_dtype_costs_only_its_own_tensor(tmp_path, scan):
    tensors = {
        "new": ("F6_E2M3", [4], bytes(3)),
        "empty": ("F32", [0, 2], b""),
        "wide": ("F64", [], np.float64(inf).tobytes()),
    }
    done = scan(write_safetensors(tmp_path / "a.safetensors", tensors))
    assert done.status == 1 and done.tensors["wide"].posinf == 1
    assert [item["name"] for item in done.json["skipped"]] == ["new"]
    assert scan(write_gguf(tmp_path / "a.gguf", 999, [32], bytes(32))).status == 2


def test_gguf_bfloat16_is_not_narrowed(tmp_path, scan):
    done = scan(write_gguf(tmp_path / "a.gguf", 30, [1], b"\x00\x49", alignment=256))
    assert done.status == 0 and done.tensors["w"].finite_max == 2.0**19


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.pt", b"PK", "not a safetensors, npz, npy or gguf file"),
        ("a.safetensors", b"<html>Not found</html>", "not a safetensors file"),
        ("a.safetensors", b"\2\0\0\0\0\0\0\0[]", "header is damaged"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.gguf", b"<html>Not found</html>", "not a GGUF file"),
        ("a.npy", b"<html>Not found</html>", "npy header"),
        ("a.npy", None, "No such file"),
    ],
)
def test_unknown_files(tmp_path, scan, name, content, words):
    if content:
        (tmp_path / name).write_bytes(content)
    done = scan(tmp_path / name)
    assert (done.status, done.out, len(done.err)) == (2, [], 1) and words in done.err[0]


def test_names_are_printed_literally_in_any_locale(tmp_path):
    mx.save_safetensors(str(tmp_path / "a"), {"[red]:smile:\x1b[2J\né": mx.array(nan)})
    done = python(tmp_path, "-m", "mlxnan", "scan", ".", env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (1, "")
    assert r"  [red]:smile:\x1b[2J\n\xe9: float32 []; 1 NaN" in done.stdout.splitlines()


@pytest.mark.parametrize("victim", ["w.npy", "config.json", "link"])
def test_the_report_never_overwrites_an_input(tmp_path, capsys, victim):
    (tmp_path / "link").symlink_to(save(tmp_path, "w.npy", mx.ones(2)))
    (tmp_path / "config.json").write_text("{}")
    before = (tmp_path / victim).read_bytes()
    assert main(["scan", "--json", str(tmp_path / victim), str(tmp_path)]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert (tmp_path / victim).read_bytes() == before


def test_a_report_may_replace_an_earlier_one_in_the_folder(tmp_path):
    save(tmp_path, "w.npy", mx.ones(2))
    (tmp_path / "report.json").write_text("old")
    assert main(["scan", str(tmp_path), "--json", str(tmp_path / "report.json")]) == 0
    assert '"found": false' in (tmp_path / "report.json").read_text()

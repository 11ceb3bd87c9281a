"""The private caches, given files that are laid out as MLX's CUDA back end writes them."""

from pathlib import Path

import pytest

from mlxnan.replay.kernel_cache import PrivateCache, is_source_of

FUSED = "Cf4IAbsADf4OAddCB_VV_f4f4_123"
LONG = f"{'Cf4IExpA' * 30}Df4OA/bsC_V_f4_123"
GATHER = "gather_float32_int32_1"


def build(folder, name, body):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    source = f"#include <x>\ntemplate <int N>\n__global__ void {name}_contiguous() {{{body}}}"
    for suffix, text in {"ptx": body, "txt": name, "cu": source}.items():
        (folder / f"{name}.{suffix}").write_text(text)


@pytest.fixture(autouse=True)
def users(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_PTX_CACHE_DIR", str(tmp_path / "users"))
    for name in (FUSED, LONG, GATHER):
        build(tmp_path / "users", name, "wrong")


def folder_of(cache):
    return Path(cache.environment()["MLX_PTX_CACHE_DIR"])


@pytest.mark.parametrize(
    ("like_users", "names"), [(True, [FUSED, LONG, GATHER]), (False, [GATHER])]
)
def test_an_empty_cache_lacks_only_the_fused_kernels(tmp_path, like_users, names):
    folder = folder_of(PrivateCache(tmp_path / "child", like_users))
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert files == {f"{name}.{suffix}" for name in names for suffix in ("ptx", "txt")}


def test_the_source_that_ran_is_found_by_the_name_that_an_empty_cache_gives_it(tmp_path):
    empty = PrivateCache(tmp_path / "empty", like_users=False)
    build(folder_of(empty), FUSED, "right")
    ((name, text),) = empty.sources().items()
    assert is_source_of(text, ["Abs", "Add"]) and not is_source_of(text, ["Abs"])
    ran = PrivateCache(tmp_path / "warm", like_users=True).source(name)
    assert ran == text.replace("right", "wrong") and ran.startswith("template")

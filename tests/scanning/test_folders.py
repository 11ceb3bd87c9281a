import json
from math import nan

import mlx.core as mx
import pytest

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def model(tmp_path):
    """Laid out as in the Hugging Face cache, with a NaN in the second shard."""
    folder = tmp_path / "snapshot"
    folder.mkdir()
    for name, shard, value in zip("ab", SHARDS, (1.0, nan), strict=True):
        with open(tmp_path / name, "wb") as blob:
            mx.save_safetensors(blob, {name: mx.array([value])})
        (folder / shard).symlink_to(f"../{name}")
    (folder / INDEX).write_text(json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}))
    for other in ("README.md", "tokenizer.json", f"._{SHARDS[0]}"):
        (folder / other).write_text("x")
    return folder


@pytest.mark.parametrize("target", [".", "..", INDEX])
def test_linked_shards_are_each_read_once(model, scan, target):
    (model / "loop").symlink_to(model)
    done = scan(model / target)
    assert (done.status, done.err, done.out[-1]) == (1, [], "NaN or Inf in 1 of 2 tensors")
    assert done.tensors["b"].file.endswith(SHARDS[1])


@pytest.mark.parametrize("lost", [SHARDS[0], "../a"])
def test_a_missing_shard_is_an_error_and_the_rest_is_read(model, scan, lost):
    (model / lost).unlink()
    done = scan(model)
    assert done.status == 2 and len(done.err) == 1 and SHARDS[0] in done.err[0]
    assert done.out[-1] == "NaN or Inf in 1 of 1 tensor; 1 file could not be read"


@pytest.mark.parametrize("text", ["", "[]", '{"weight_map": {"a": 1}}', '{"weight_map": {}}'])
def test_a_damaged_index_is_an_error(model, scan, text):
    (model / INDEX).write_text(text)
    done = scan(model)
    assert done.status == 2 and len(done.err) == 1 and INDEX in done.err[0]


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("target", [".", SHARDS[0]])
def test_a_healthy_shard_alone_is_not_clean(model, scan, has_index, target):
    (model / SHARDS[1]).unlink()
    if not has_index:
        (model / INDEX).unlink()
    done = scan(model / target)
    assert done.status == 2 and len(done.err) == 1 and f"{SHARDS[1]}: missing" in done.err[0]
    assert done.out == ["no NaN or Inf in 1 tensor; 1 file could not be read"]


@pytest.mark.parametrize(
    ("numbers", "count", "missing"),
    [
        (["00", "01"], "02", []),
        (["00", "01", "02"], "02", []),
        (["00", "02"], "03", ["01"]),
        (list(map(str, range(2, 11))), "10", ["1"]),
    ],
)
def test_other_ways_to_number_shards(tmp_path, scan, numbers, count, missing):
    for number in numbers:
        mx.savez(str(tmp_path / f"w-{number}-of-{count}"), w=mx.ones(2))
    errors = [error["file"] for error in scan(tmp_path).json["errors"]]
    assert errors == [str(tmp_path / f"w-{number}-of-{count}.npz") for number in missing]


def test_a_numbered_checkpoint_is_no_shard(tmp_path, scan):
    mx.savez(str(tmp_path / "step_100_of_5000"), w=mx.ones(2))
    assert scan(tmp_path).status == 0


def test_one_shard_of_a_whole_model_can_be_scanned_by_itself(model, scan):
    done = scan(model / SHARDS[0])
    assert (done.status, list(done.tensors)) == (0, ["a"])


def test_several_paths_make_one_report_and_no_file_is_read_twice(model, tmp_path, scan):
    mx.savez(str(tmp_path / "more"), c=mx.ones(2))
    done = scan(model, tmp_path / "more.npz", model / ".." / model.name / SHARDS[1])
    assert (done.status, done.err, done.out[-1]) == (1, [], "NaN or Inf in 1 of 3 tensors")
    (tmp_path / "empty").mkdir()
    done = scan(tmp_path / "more.npz", tmp_path / "empty", tmp_path / "absent.npy")
    assert (done.status, len(done.err), list(done.tensors)) == (2, 2, ["c"])


def test_a_missing_part_of_a_split_gguf(tmp_path, scan):
    mx.save_gguf(str(tmp_path / "m-00001-of-00002.gguf"), {"w": mx.ones(2)})
    done = scan(tmp_path)
    assert done.status == 2 and "m-00002-of-00002.gguf: missing" in done.err[0]


def test_other_formats_are_named_and_never_clean_by_themselves(tmp_path, scan):
    (tmp_path / "pytorch_model.bin").write_text("x")
    assert scan(tmp_path).status == 2
    mx.save(str(tmp_path / "w"), mx.ones(2))
    done = scan(tmp_path)
    assert done.status == 0 and "not read" in done.out[0] and "pytorch_model.bin" in done.out[0]

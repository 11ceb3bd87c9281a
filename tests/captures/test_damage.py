"""What is not a whole capture gets one line and status 2, and runs nothing."""

import json
import os
import random
from pathlib import Path

import mlx.core as mx
import pytest
from captures.mutating import mutated, rewrite
from support import python

import mlxnan
from mlxnan.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture
def path(captured):
    def step(x):
        return mx.vmap(mx.grad(lambda row: mx.sqrt(row[::-1] * 2.5).sum()))(x.T)

    x = mx.array([[1.0, 0.0], [2.0, 3.0]]).T
    mx.eval(x)
    return Path(captured(lambda: mx.compile(step)(x)).capture)


def refusal(path, capsys):
    assert main(["replay", str(path)]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    with pytest.raises((ValueError, FileNotFoundError)):
        mlxnan.load(path)
    return err


@pytest.mark.parametrize("name", ["capture.json", "arrays.safetensors"])
def test_a_truncated_changed_or_missing_file(path, capsys, name):
    whole = (path / name).read_bytes()
    flipped = whole[:-1] + bytes([whole[-1] ^ 1])
    for damaged in b"", whole[:7], whole[: len(whole) // 2], flipped, whole.replace(b"2", b"3", 1):
        (path / name).write_bytes(damaged)
        assert f"{name} is damaged" in refusal(path, capsys)
    (path / name).unlink()
    assert f"it has no {name}" in refusal(path, capsys)
    os.mkfifo(path / name)
    assert f"it has no {name}" in refusal(path, capsys)


def test_a_newer_format(path, capsys):
    (path / "capture.json").write_text('{"format": 2}')
    assert "format 2 is newer" in refusal(path, capsys)


def test_the_folder_of_captures_and_a_missing_one(path, capsys):
    assert f"name one: {path.name}" in refusal(path.parent, capsys)
    assert "no such file" in refusal(path / "nothing", capsys)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_an_editor_saved_again_still_opens(path, encoding):
    document = json.loads((path / "capture.json").read_text())
    text = json.dumps(document, indent=2, sort_keys=True).replace("\n", "\r\n")
    (path / "capture.json").write_bytes(text.encode(encoding))
    assert mlxnan.load(path / "capture.json").report.origin.op == "sqrt"


@pytest.mark.parametrize(
    "op",
    [
        *("save", "load", "import_function", "fast.metal_kernel", "export_to_dot", "eval"),
        *("distributed.all_sum", "set_memory_limit", "array.__setstate__", "array.__class__"),
        *("__builtins__.eval", "__loader__.load_module", "array.at.__class__", "os.system", "edit"),
    ],
)
def test_only_ops_that_compute_arrays_resolve(path, capsys, op):
    rewrite(path, lambda document: document["nodes"][0].update(op=op))
    assert "which is no op of MLX" in refusal(path, capsys)


def test_strides_cannot_reach_outside_the_data(path, capsys):
    def stretch(document):
        next(entry for entry in document["arrays"] if "strides" in entry)["strides"][0] = 1 << 30

    rewrite(path, stretch)
    assert "outside its data" in refusal(path, capsys)


def test_a_small_file_cannot_stand_for_endless_work(path, capsys):
    def nest(document):
        nodes, bodies = document["nodes"], document["bodies"]
        for _ in range(60):
            bodies.append(bodies[0] | {"nodes": [len(nodes) - 1] * 2})
            nodes.append(nodes[0] | {"op": "call", "bodies": [len(bodies) - 1]})
        document["graph"]["nodes"].append(len(nodes) - 1)

    rewrite(path, nest)
    assert "more than" in refusal(path, capsys)


def test_source_comes_from_the_capture_and_stays_text(path, tmp_path):
    (private := tmp_path / "private.txt").write_text("local secret\n" * 999)

    def point_elsewhere(document):
        for frame in document["frames"]:
            frame["file"], frame["function"], frame["qualified_name"] = str(private), "\x1b[2J", ""

    rewrite(path, point_elsewhere)
    report = mlxnan.load(path).report
    for text in (str(report), report.text(verbose=True)):
        assert "local secret" not in text and "\x1b" not in text
    assert "\\x1b[2J" in report.text(verbose=True)


def test_mutated_documents_open_or_are_refused(path):
    whole, outcomes = (path / "capture.json").read_text(), set()
    for seed in range(300):
        (path / "capture.json").write_text(whole)
        rewrite(path, lambda document: mutated(document, random.Random(seed)))  # noqa: B023
        try:
            outcomes.add(type(mlxnan.load(path)).__name__)
        except ValueError as error:
            assert "\n" not in str(error) and str(error).startswith("cannot open the capture")
            outcomes.add("refused")
    assert outcomes == {"Capture", "refused"}


@pytest.mark.parametrize("command", ["replay", "kernels"])
def test_a_missing_document_gets_one_line(command, tmp_path):
    done = python(tmp_path, "-m", "mlxnan", command, "gone/capture.json")
    assert done.returncode == 2
    assert done.stderr == "mlxnan: cannot run gone/capture.json: no such file\n"

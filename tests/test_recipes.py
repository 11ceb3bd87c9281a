"""Each recipe fails as docs/guides/common-causes.md quotes it, and trains with its fix."""

import math
import re
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from support import VERSION, bisect, python

from mlxnan import compat

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "guides" / "common-causes.md").read_text(encoding="utf-8")
QUOTES = dict(re.findall(r"\]\(\.\./\.\./examples/(\w+)\.py\).*?```text\n(.*?)```", PAGE, re.S))
UNFUSED = {"MLX_DISABLE_COMPILE": "1"}  # each kernel would take a second to build


def comparable(text):
    """Without the layout, and what depends on the processor."""
    text = re.sub(r"(cures|guards)(,| \().*", r"\1", text)
    return " ".join(re.sub(r"MLX\s[\d.]+\son[^)]*\)", "MLX", text).split())


def assert_quoted(name, shown):
    """A quote leaves out whole paragraphs and whole labelled lines."""
    if sys.version_info >= (3, 11) and mx.default_device() == mx.Device(mx.cpu):
        for part in re.split(r"\n\n|\n(?=  [A-Z])", QUOTES[name]):
            assert comparable(part) in comparable(shown)


def failure(tmp_path, name, env=UNFUSED, quoted=True):
    link = tmp_path / "examples"
    link.symlink_to(ROOT / "examples")
    done, report = bisect(tmp_path, f"examples/{name}.py", env=env)
    assert done.returncode == 1, done.stderr
    if quoted:
        assert_quoted(name, done.stderr)
    return report, done.stdout


def trained(name, env=UNFUSED):
    """What the fixed recipe prints, after a check that its loss fell."""
    done = python(ROOT, f"examples/{name}.py", "--fix", env=env)
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert all(map(math.isfinite, losses)) and losses[-1] < losses[0] / 2
    return done


def cures(report):
    return [fix["change"] for fix in report["fixes"] if fix["verdict"] in ("cures", "guards")]


def test_every_recipe_is_on_the_page():
    assert set(QUOTES) == {path.stem for path in (ROOT / "examples").glob("*.py")} - {"overflow"}


def test_a_padding_mask(tmp_path):
    report, printed = failure(tmp_path, "bert_mask_float16")
    assert "float32  loss 0." in printed and report["origin"]["dtype"] == "float16"
    assert "-10000 in place of -1e+09" in cures(report)


def test_a_weight_that_was_never_loaded(tmp_path):
    report, _ = failure(tmp_path, "weight_never_loaded")
    assert report["terms"]["zero_weights"] == ["layers.0.std"]


def test_a_distance_of_zero(tmp_path):
    report, _ = failure(tmp_path, "distance_of_zero")
    assert (report["origin"]["op"], report["origin"]["phase"]) == ("sqrt", "backward")
    assert report["batch"]["company"][0] == {"row": 4, "beside": [11], "only": True}


def test_a_batch_in_the_wrong_unit(tmp_path):
    report, _ = failure(tmp_path, "unscaled_batch")
    found = report["divergence"]
    assert (found["cause"], found["since"], found["outlier"]["index"]) == ("batch", 30, [11, 4])
    assert "optim.clip_grad_norm(grads, 1)" in cures(report)


def test_an_idle_expert(tmp_path):
    report, _ = failure(tmp_path, "moe_idle_expert")
    assert (report["origin"]["op"], report["nan"]["op"]) == ("log", "multiply")
    assert "log(maximum(x, 1e-06))" in cures(report)


def test_top_k_weights(tmp_path):
    report, _ = failure(tmp_path, "moe_top_k_float16")
    at = [report["terms"][name] for name in ("step", "row", "position", "token")]
    assert (report["origin"]["op"], at) == ("divide", [30, 2, 11, 31])


def test_a_matrix_that_fails_only_in_company(tmp_path):
    tries_rows = not compat.may_crash_on_other_values("linalg.eigh")
    report, _ = failure(tmp_path, "batched_eigh", quoted=tries_rows)
    assert (report["origin"]["op"], report["origin"]["index"][0]) == ("log", 3)
    if tries_rows:
        assert report["batch"]["company"] == [{"row": 3, "beside": [12], "only": True}]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "bert_mask_float16",
        "weight_never_loaded",
        "distance_of_zero",
        "unscaled_batch",
        "moe_idle_expert",
        "moe_top_k_float16",
        "batched_eigh",
    ],
)
def test_the_fix_trains(name):
    trained(name)


@pytest.mark.slow
def test_a_label_past_the_vocabulary():
    done = python(ROOT, "examples/label_past_vocabulary.py")
    assert done.returncode == 1 and "step 250" in done.stdout and "step 300" not in done.stdout
    assert_quoted("label_past_vocabulary", done.stderr)
    fixed = trained("label_past_vocabulary", env={})
    assert "step 300" in fixed.stdout and "call 270 of train_step()" in fixed.stderr


@pytest.mark.slow
def test_gumbel_noise(tmp_path):
    same_noise = VERSION >= (0, 31)  # an older MLX meets the rare draw at another step
    report, _ = failure(tmp_path, "moe_gumbel", env={}, quoted=same_noise)
    assert (report["origin"]["op"], report["nan"]["op"]) == ("random.gumbel", "multiply")
    assert "step 200" in trained("moe_gumbel", env={}).stdout


@pytest.mark.slow
def test_a_router_that_fails_only_when_compiled(tmp_path):
    name, no_fault = "moe_compiled_router", "does not have this fault"
    assert no_fault in python(ROOT, f"examples/{name}.py", env=UNFUSED).stdout
    trained(name, env={})
    if no_fault in python(ROOT, f"examples/{name}.py").stdout:
        pytest.skip("this MLX keeps the sign of -0.0")
    report, _ = failure(tmp_path, name, env={})
    assert report["compile_only"] and "Divide" in report["kernel"]["name"]


@pytest.mark.slow
def test_t5_in_float16(tmp_path):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers")
    report, _ = failure(tmp_path, "t5_float16", env={})
    assert report["origin"]["module"] == "encoder.blocks.6.ff.wo"
    assert report["nan"]["module"] == "encoder.blocks.7.attention.norm"
    fix = next(fix for fix in report["fixes"] if fix["finite"])
    assert fix["change"] == "encoder.blocks.*.ff.wo and the residual in float32"
    assert fix["moved"] < 0.005
    assert "translation: Das ist gut." in trained("t5_float16", env={}).stdout

"""`mlxnan plan`, `run --plan` and `bisect --plan`, through the real command."""

import json
import math
import re
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from planning.program import TOKENS, build
from support import bisect, python, write

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).parent / "format1" / "plan.json"
UNFUSED = {"MLX_DISABLE_COMPILE": "1"}  # each kernel would take a second to build


@pytest.fixture
def folder(tmp_path):
    shutil.copy(Path(__file__).with_name("program.py"), tmp_path)
    return tmp_path


def command(folder, *words):
    return python(folder, "-m", "mlxnan", *words, env=UNFUSED, timeout=900)


def in_float32(*faults):
    return build(*faults, dtype=mx.float32)(mx.array(TOKENS)).sum().item()


def test_one_command_cures_two_faults_and_the_plan_then_runs(folder, uncompiled):
    faults = "mask", "residual", "stepwise", "quantized"
    done = command(folder, "plan", "program.py", *faults)
    assert done.returncode == 0, done.stderr
    assert (folder / "runs").read_text() == "**"
    text = " ".join(done.stdout.split())
    assert "1 of 25 matrix products (4.0%)" in text and "bfloat16 with no plan" in text
    assert "model.layers[1].down.set_dtype(mx.float32)" in text

    done = command(folder, "run", "--plan", "plan.json", "program.py", *faults)
    assert (done.returncode, done.stderr) == (0, "")
    assert float(done.stdout) == pytest.approx(in_float32(*faults), rel=0.01)


@pytest.mark.slow
def test_training_saves_no_nan_while_it_is_planned_and_bisect_confirms_the_plan(folder):
    done = command(folder, "plan", "--out", "adam.json", "program.py", "train", "residual")
    assert done.returncode == 0 and "before it saves NaN" in done.stderr, done.stderr
    assert json.loads((folder / "adam.json").read_bytes())["optimizer_float32"] is True

    words = "--plan", "adam.json", "program.py", "train", "residual"
    done, report = bisect(folder, *words, env=UNFUSED)
    assert done.returncode == 0 and not report["found"], done.stderr
    weights = mx.load(str(folder / "weights.safetensors"))
    assert all(mx.isfinite(weight).all() for weight in weights.values())
    wide = {name for name, weight in weights.items() if weight.dtype == mx.float32}
    assert wide == {"layers.1.down.weight"}


def test_a_capture_gives_a_plan_for_its_program(folder, uncompiled):
    bisect(folder, "--budget", 0, "--capture", "saved", "program.py", "residual", env=UNFUSED)
    done = command(folder, "plan", *(folder / "saved").iterdir())
    assert done.returncode == 0 and "by replay of the capture" in done.stdout, done.stderr
    done = command(folder, "run", "--plan", "plan.json", "program.py", "residual")
    assert float(done.stdout) == pytest.approx(in_float32("residual"), rel=0.01)


def test_the_stored_plan_works_in_code_before_during_and_after_a_watch(folder):
    source = f"""
    import mlx.core as mx, mlxnan
    from program import TOKENS, build, train

    net = build("mask", "residual")
    mlxnan.apply_plan(net, {str(STORED)!r})
    for _ in range(2):
        print(net(mx.array(TOKENS)).sum().item())
        with mlxnan.watch():
            print(net(mx.array(TOKENS)).sum().item())
    loss, optimizer = train(net, steps=2)
    print(loss.item(), optimizer.state["norm"]["weight"]["v"].dtype, net.norm.weight.dtype)
    print((mx.ones(1) * -1e9).item())
    """
    done = python(folder, write(folder, source, "use.py"), env=UNFUSED)
    *sums, loss, state, weight, elsewhere = done.stdout.split()
    assert len(sums) == 4 and len(set(sums)) == 1, done.stderr
    assert math.isfinite(float(sums[0])) and math.isfinite(float(loss))
    assert (state, weight, float(elsewhere)) == ("mlx.core.float32", "mlx.core.float16", -1e9)


def test_the_part_for_any_class_reaches_each_later_model_and_holds_beside_another(tmp_path):
    source = """
    import mlx.core as mx, mlx.nn as nn

    class Other(nn.Sequential):
        pass

    for kind in Other, nn.Sequential, nn.Sequential:
        print(kind(nn.Identity(), nn.Identity())(mx.ones(2, mx.float16)).dtype)
    """
    models = {"*": {"outputs_to_float32": ["layers.1"]}, "Other": {"cast_back_inputs": [""]}}
    (tmp_path / "plan.json").write_text(json.dumps({"format": 1, "models": models}))
    done = command(tmp_path, "run", "--plan", "plan.json", write(tmp_path, source))
    assert done.stdout.split() == ["mlx.core.float32"] * 3, done.stderr


@pytest.mark.parametrize(
    ("name", "models", "said", "output"),
    [
        ("run", {"Net": {"float32": ["layers.7.down"]}}, 'Net lacks: "layers.7.down"', False),
        ("bisect", {"Net": {"float32": ["layers.7.down"]}}, 'Net lacks: "layers.7.down"', False),
        ("run", {"T5": {"float32": ["norm"]}}, 'no model of class T5 with a module "norm"', True),
        ("run", [], '"models" must be an object', False),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(folder, name, models, said, output):
    (folder / "plan.json").write_text(json.dumps({"format": 1, "models": models}))
    done = command(folder, name, "--plan", "plan.json", "program.py")
    assert done.returncode == 2 and said in done.stderr and "Traceback" not in done.stderr
    assert bool(done.stdout) == output


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("print(mx.log(-mx.ones(2, mx.float16)))", 1, "NaN when computed in float32 too"),
        ("print(mx.ones(2) + 1)", 2, "computed nothing in float16"),
        pytest.param(
            "print(mx.vmap(lambda x: x * x > 1)(mx.ones(2, mx.float16)))",
            2,
            "no floats to compare",
            marks=pytest.mark.slow,
        ),
        ("raise SystemExit(7)", 7, "nothing to plan"),
    ],
)
def test_without_a_cure_no_plan_is_written(tmp_path, line, status, said):
    done = command(tmp_path, "plan", write(tmp_path, f"import mlx.core as mx\n{line}"))
    assert done.returncode == status and said in done.stdout + done.stderr
    assert not (tmp_path / "plan.json").exists()


def test_a_file_that_is_no_plan_is_not_overwritten(folder):
    (folder / "plan.json").write_text('{"monday": "train"}')
    done = command(folder, "plan", "program.py")
    assert done.returncode == 2 and "exists and is no plan" in done.stderr
    assert not (folder / "runs").exists()


@pytest.mark.slow
def test_flan_t5_planned_from_one_prompt_is_close_on_ten_others(tmp_path):
    pytest.importorskip("tokenizers")
    program = ROOT / "benchmarks" / "half_models.py", "google/flan-t5-small"
    done = command(tmp_path, "plan", *program)
    assert done.returncode == 0 and done.stdout.startswith("finite: False"), done.stderr
    wide, products = map(int, re.search(r"(\d+) of (\d+) matrix products", done.stdout).groups())
    assert products == 193 and wide <= 14

    others = "--prompts", *range(1, 11), "--save"
    command(tmp_path, "run", "--plan", "plan.json", *program, *others, "planned.safetensors")
    python(tmp_path, *program, "--dtype", "float32", *others, "exact.safetensors", env=UNFUSED)
    planned, exact = (mx.load(str(tmp_path / f"{x}.safetensors")) for x in ("planned", "exact"))
    assert len(exact) == 20
    for name, x in exact.items():
        assert planned[name].dtype == mx.float16
        assert mx.abs(planned[name] - x).max() < 0.01 * mx.abs(x).max(), name

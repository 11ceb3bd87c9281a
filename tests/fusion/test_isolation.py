"""Faults of MLX's own compile, real and planted, found in processes with their own caches."""

import os
import random
from pathlib import Path

import mlx.core as mx
import pytest
from fusion import planting
from support import ON_GPU, bisect, needs_gpu, python, write

STEP = Path(__file__).with_name("training_step.py")
# "all" plants a fault in each kernel of the step in turn.
PLANTS = range(16) if os.environ.get("MLXNAN_PLANTS") == "all" else [0]


def lines(kernel):
    return [
        Path(f["file"]).read_text().splitlines()[f["line"] - 1].strip() for f in kernel["lines"]
    ]


def status(folder, env):
    return python(folder, folder / "out" / "repro.py", env=env).returncode


def contents(env):
    return {p: p.read_bytes() for p in Path(env["TMPDIR"]).rglob("*") if p.is_file()}


def shuffled(temp, seed):
    sources = planting.sources(temp)
    return random.Random(seed).sample(sources, len(sources))


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="only the CPU back end has a kernel cache to plant a fault in")
@pytest.mark.parametrize("draw", PLANTS)
def test_a_fault_planted_in_a_random_kernel_is_traced_to_it(tmp_path, warm_cache, draw):
    source = shuffled(warm_cache["TMPDIR"], seed=0)[draw]
    planting.spoil(source)
    before = contents(warm_cache)
    done, report = bisect(tmp_path, STEP, env=warm_cache)
    kernel = report["kernel"]
    assert (done.returncode, report["compile_only"]) == (1, True)
    assert (kernel["name"], kernel["alternatives"]) == (planting.kernel_name(source), [])
    assert (kernel["cause"], kernel["after"]) == ("history", None)
    assert "__builtin_nanf" in kernel["source"]
    assert contents(warm_cache) == before  # the user's cache is never touched


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_real_fault_buried_in_a_training_step(tmp_path, warm_cache, phase):
    rng = random.Random(phase)
    place = f"{phase}-{rng.choice(['attention', 'mlp'])}-{rng.randrange(2)}"
    _, report = bisect(tmp_path, "--repro", "out", STEP, place, env=warm_cache)
    kernel = report["kernel"]
    assert report["compile_only"] and kernel["smallest"] and kernel["cause"] == "kernel"
    assert "DivideExp" in kernel["name"]
    assert "return mx.exp((mx.abs(x) + 1) / -0.0)" in lines(kernel)
    assert (report["origin"]["phase"], kernel["wrong"]["module"]) == (
        phase,
        f"layers.{int(place[-1]) + 1}",
    )
    assert [fix["finite"] for fix in report["fixes"]] == [True]
    text = (tmp_path / "out" / "repro.py").read_text()
    assert len(text.splitlines()) <= 45 and "mlxnan" not in text
    assert status(tmp_path, warm_cache) == 1
    assert status(tmp_path, warm_cache | {"MLX_DISABLE_COMPILE": "1"}) == 0


COLLISION = """
import mlx.core as mx
warm = mx.compile(lambda x: (x - 21) / 5)
cold = mx.compile(lambda x: (x - 2) / 15)
mx.eval(warm(mx.array([25.0, 30.0])))
print(mx.sqrt(cold(mx.array([3.0, 8.0]))).sum().item())
"""


def test_a_wrong_finite_value_that_needs_an_earlier_kernel(tmp_path, empty_cache):
    _, report = bisect(tmp_path, "--repro", "out", write(tmp_path, COLLISION), env=empty_cache)
    kernel = report["kernel"]
    assert (kernel["cause"], kernel["rounding"]) == ("history", False)
    assert (kernel["lines"][0]["line"], kernel["after"]["lines"][0]["line"]) == (3, 2)
    assert (kernel["compiled"], kernel["eager"]) == ("-2.6", "0.4")  # (8 - 21) / 5
    assert (report["nan"]["op"], report["nan"]["stack"][-1]["line"]) == ("sqrt", 5)
    assert "mx.contiguous" in report["fixes"][0]["change"]
    fresh = {"TMPDIR": str(tmp_path)}
    assert (status(tmp_path, fresh), status(tmp_path, fresh | {"MLX_DISABLE_COMPILE": "1"})) == (
        1,
        0,
    )


@pytest.mark.slow
def test_without_a_disk_cache_the_earlier_calls_are_run_first(tmp_path, empty_cache):
    """As on Metal, where a wrong kernel lives only in its process."""
    source = COLLISION.rpartition("print")[0] + (
        "import os, shutil, tempfile\n"
        "shutil.rmtree(tempfile.gettempdir()); os.mkdir(tempfile.gettempdir())\n"
        "print(mx.sqrt(cold(mx.array([3.0, 8.0]))).sum().item())\n"
    )
    kernel = bisect(tmp_path, write(tmp_path, source), env=empty_cache)[1]["kernel"]
    assert (kernel["cause"], kernel["after"]["lines"][0]["line"]) == ("history", 2)


def test_when_the_budget_ends_the_verdict_still_stands(tmp_path, empty_cache):
    done, report = bisect(tmp_path, "--budget", 0, write(tmp_path, COLLISION), env=empty_cache)
    assert (done.returncode, report["compile_only"], report["kernel"]) == (1, True, None)
    assert "budget of 0 s ended" in report["notes"][0]


GUARDED = """
import mlx.core as mx, mlxnan
from mlxnan.replay import sandbox

def two_answers(self, *args, run=sandbox.Sandbox.run, **kwargs):
    answers = run(self, *args, **kwargs)
    yield next(answers)
    yield next(answers)
    raise sandbox.OutOfTime

sandbox.Sandbox.run = two_answers
try:
    mlxnan.compile(lambda x: mx.exp(x.sum() / -0.0).max().sum().sum().sum())(mx.ones(2))
except mlxnan.NonFiniteError as error:
    fault = error.report.kernel
    print(fault.smallest, [op.op for op in fault.region.ops])
"""


def test_a_search_that_is_cut_short_reports_the_last_region_that_it_verified(tmp_path, empty_cache):
    done = python(tmp_path, write(tmp_path, GUARDED), env=empty_cache)
    assert done.stdout == "False ['sum', 'divide', 'exp']\n"


def test_a_fault_of_the_simplifier_blames_no_kernel(tmp_path, empty_cache):
    source = """
    import mlx.core as mx
    @mx.compile
    def gap(x):
        natural = mx.log(x).sum()
        binary = mx.log2(x).sum()
        return mx.stack([natural, binary])
    both = gap(mx.array([2.0, 8.0]))
    print((1 / (both[0] - both[1])).item())
    """
    _, report = bisect(tmp_path, "--repro", "out", write(tmp_path, source), env=empty_cache)
    if not report["found"]:
        pytest.skip(f"MLX {mx.__version__} does not take log2 for log")
    assert report["kernel"]["cause"] == "simplifier"
    assert [line["line"] for line in report["kernel"]["lines"]] == [4, 5]
    assert status(tmp_path, empty_cache) == 1


def test_a_difference_of_rounding_is_blamed_only_when_it_does_the_harm(tmp_path, empty_cache):
    source = """
    import mlx.core as mx
    clamp = mx.compile(lambda x: mx.maximum(x, 1 + 1e-7))
    print(mx.rsqrt(clamp(mx.ones(2)) - 1).sum().item())
    """
    _, report = bisect(tmp_path, "--repro", "out", write(tmp_path, source), env=empty_cache)
    if not report["found"]:
        pytest.skip(f"MLX {mx.__version__} prints its constants in full")
    assert (report["kernel"]["rounding"], report["origin"]["op"]) == (True, "rsqrt")
    assert status(tmp_path, empty_cache) == 1


@pytest.mark.slow
def test_the_lines_include_where_the_same_kernel_makes_inf_of_the_wrong_value(
    tmp_path, empty_cache
):
    source = """
    import mlx.core as mx
    @mx.compile
    def steep(x):
        sign = mx.tanh(x / -0.0)
        harmless = mx.abs(x)
        return harmless / (sign - 1)
    print(steep(mx.ones(2)).sum().item())
    """
    kernel = bisect(tmp_path, write(tmp_path, source), env=empty_cache)[1]["kernel"]
    assert [op["line"] for op in kernel["ops"]] == [4]
    assert [line["line"] for line in kernel["lines"]] == [4, 6]
    assert sorted(line["line"] for line in kernel["whole"]["lines"]) == [4, 5, 6]


@pytest.mark.slow
def test_a_wrong_finite_value_that_was_evaluated_long_before_the_nan(tmp_path, empty_cache):
    source = """
    import mlx.core as mx
    x = mx.compile(lambda x: mx.tanh(x / -0.0))(mx.ones(2))
    for _ in range(5):
        mx.eval(x := x * 2)
    print(mx.sqrt(-x).sum().item())
    """
    _, report = bisect(tmp_path, write(tmp_path, source), env=empty_cache)
    assert (report["compile_only"], report["kernel"]["lines"][0]["line"]) == (True, 2)
    assert report["origin"]["op"] == "sqrt"


@pytest.mark.slow
def test_lazy_captured_arrays_whose_kernels_the_simplifier_merges(tmp_path, empty_cache):
    source = """
    import mlx.core as mx
    left, right = mx.array([2.0, 7.0]), mx.array([1.0, 3.0])
    first = mx.compile(lambda a, b: (a + b) * a)(left, right)
    second = mx.compile(lambda a, b: (a + b) * b)(left, right)
    print(mx.compile(lambda x: x / (first - second))(mx.ones(2)).sum().item())
    """
    _, report = bisect(tmp_path, write(tmp_path, source), env=empty_cache)
    if not report["found"]:
        pytest.skip(f"MLX {mx.__version__} does not merge these kernels")
    assert (report["kernel"]["cause"], report["origin"]["stack"][-1]["line"]) == ("simplifier", 5)
    assert {3, 4} <= {line["line"] for line in report["kernel"]["lines"]}


@needs_gpu
def test_an_unordered_sum_in_the_region_changes_neither_cause_nor_reproducer(tmp_path, empty_cache):
    source = """
    import mlx.core as mx
    ids, y = mx.random.randint(0, 4, (512,)), mx.random.normal((512, 8))
    mx.eval(ids, y)
    def update(w):
        gradient = mx.abs(mx.grad(lambda w: (w[ids] * y).sum())(w))
        return mx.tanh(gradient / -0.0) * gradient
    step = mx.compile(lambda w: mx.vjp(update, [w], [w])[0][0])  # which is never cut apart
    print(mx.sqrt(-step(mx.ones((4, 8)))).sum().item())
    """
    _, report = bisect(tmp_path, "--repro", "out", write(tmp_path, source), env=empty_cache)
    assert report["kernel"]["cause"] == "kernel" and report["repro"]

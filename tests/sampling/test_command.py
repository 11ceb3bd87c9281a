"""`mlxnan replay script.py`."""

import json

import pytest
from support import python, write

PROGRAM = """
    import sys
    import mlx.core as mx

    mx.random.seed(0)
    state = [mx.random.state]

    def step(low):
        u = mx.random.uniform(shape=(64,), dtype=mx.float16)
        print("traced")
        return mx.log(u + low).sum() * 0, u.max()

    step = mx.compile(step, inputs=state, outputs=state)
    for _ in range(40):
        print([x.item() for x in step(mx.array(float(sys.argv[1]), mx.float16))])
"""


def replay(folder, *args):
    done = python(folder, "-m", "mlxnan", "replay", "--json", "report.json", *args)
    return done, json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize("low", [0, pytest.param(0.01, marks=pytest.mark.slow)])
def test_a_compiled_loop_is_audited_and_prints_the_same(tmp_path, low):
    script = write(tmp_path, PROGRAM)
    done, report = replay(tmp_path, script, low)
    assert done.stdout == python(tmp_path, script, low).stdout
    assert (done.returncode, report["found"]) == (int(not low), not low)
    assert "1 random draw audited" in " ".join(done.stderr.split())
    hazards = [(h["kind"], h["file"], h["line"]) for h in report["hazards"]]
    assert hazards == [("sampling-tail", str(script), 8)] * (not low)
    assert ("about once in" in done.stderr) == (not low)


def test_repeated_noise_and_what_could_not_be_audited_are_said(tmp_path):
    source = """
        import mlx.core as mx
        shuffle = mx.compile(lambda x: mx.random.permutation(x))
        for _ in range(3):
            mx.eval(shuffle(mx.arange(9)))
    """
    done, report = replay(tmp_path, write(tmp_path, source))
    assert (done.returncode, report["found"]) == (0, False)
    assert [(h["kind"], h["line"]) for h in report["hazards"]] == [("frozen-key", 2)]
    assert "0 random draws audited, 1 could not be" in " ".join(done.stderr.split())


@pytest.mark.slow
def test_a_faulty_script_is_reported_as_under_bisect(tmp_path):
    done, report = replay(
        tmp_path, write(tmp_path, "import mlx.core as mx\nprint(mx.zeros(1) / 0)")
    )
    assert (done.returncode, report["origin"]["op"]) == (1, "divide")

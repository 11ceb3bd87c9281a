"""A fault in the recorder costs one warning, and never the run."""

import mlx.core as mx
import pytest
from record.comparing import bits

from mlxnan import failures
from mlxnan.record import evaluations, identify, lazy, sites
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder


def program(file):
    mx.random.seed(0)
    x = mx.random.normal((3,)) + mx.array([1.0, 2.0, 3.0])
    x += mx.distributed.all_sum(x.at[0].add(1))
    mx.save(file, x)
    x = mx.grad(lambda x: mx.custom_function(mx.sin)(x).sum())(mx.load(file))
    compiled = mx.compile(lambda x: x @ x)
    return bits([compiled(x), mx.vmap(compiled)(x[None]), list(x), mx.random.state[0]])


def broken(*args, **kwargs):
    raise RuntimeError("injected")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (sites, "here"),
        (lazy.Registry, "bind"),
        (identify, "recipe"),
        (identify, "custom_rules"),
        (evaluations, "upstream"),
        (evaluations, "Evaluation"),
    ],
    ids=lambda part: getattr(part, "__name__", part),
)
def test_program_goes_on_with_one_warning(owner, name, monkeypatch, tmp_path):
    file = str(tmp_path / "x.npy")
    plain = program(file)
    monkeypatch.setattr(failures, "_warned", set())
    monkeypatch.setattr(owner, name, broken)
    recorder = Recorder(lambda evaluation: None)
    with pytest.warns(RuntimeWarning, match="injected") as caught, recording(recorder):
        assert program(file) == plain
    assert len(caught) == 1
    assert recorder.failed


def test_update_that_was_not_recorded_does_not_replay_as_the_old_value(monkeypatch):
    monkeypatch.setattr(failures, "_warned", set())
    seen = []
    with pytest.warns(RuntimeWarning, match="injected"), recording(Recorder(seen.append)):
        x = mx.ones(2)
        with monkeypatch.context() as patch:
            patch.setattr(sites, "here", broken)
            x += 1
        mx.eval(x * 2)
    (held,) = seen[-1].graph.inputs.values()
    assert (held.source, held.array.tolist()) == ("unseen", [2, 2])

"""Calls that cannot be seen into go to the child processes too."""

import pickle

import mlx.core as mx
import pytest
from support import needs_metal, raised_by_a_handler

import mlxnan
from mlxnan.core.budget import Budget
from mlxnan.fusion import kernel_map, prebuild
from mlxnan.record import traces
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder
from mlxnan.replay import pickling
from mlxnan.replay.interpreter import replay
from mlxnan.replay.sandbox import Sandbox
from mlxnan.replay.symptom import Symptom
from mlxnan.sampling import compiled_runs


@pytest.fixture(params=["imported", "custom", pytest.param("metal", marks=needs_metal)])
def hidden(request, tmp_path):
    """Made before the recording. MLX can export all but the custom function."""
    if request.param == "imported":
        mx.export_function(path := str(tmp_path / "f.mlxfn"), lambda x: mx.cumsum(x), mx.ones(2))
        imported = mx.import_function(path)
        return lambda x: imported(x)[0]
    if request.param == "custom":
        custom = mx.custom_function(lambda x: mx.cumsum(x))
        custom.jvp(lambda primals, tangents: tangents)
        return custom
    kernel = mx.fast.metal_kernel("copy", ["x"], ["y"], "y[0] = x[0]; y[1] = x[1];")
    launch = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1), "output_dtypes": [mx.float32]}
    return lambda x: kernel(inputs=[x], output_shapes=[(2,)], **launch)[0]


def symptom_of(function):
    """With the result, which is evaluated under MLX's real compile."""
    evaluations = []
    with recording(Recorder(evaluations.append)):
        mx.eval(result := function())
    (evaluation,) = evaluations
    return Symptom(evaluation.graph, {evaluation.wanted[0]: mx.ones(2, mx.bool_)}), result


def test_a_pickled_call_gives_the_same_values_and_passes_nan_on(hidden):
    symptom, result = symptom_of(lambda: hidden(mx.array([1.0, 2.0])))
    pickled = pickle.loads(pickling.dumps(symptom))
    assert [node.op for node in pickled.graph.nodes if "function" in node.options] == ["opaque"]
    assert replay(pickled.graph, pickled.alarming)[0].tolist() == result.tolist()
    spoiled = {var: mx.array([mx.nan, 2.0]) for var in pickled.graph.inputs}
    assert pickled.persists(
        {var: replay(pickled.graph, [var], inputs=spoiled)[0] for var in pickled.alarming}
    )


@pytest.mark.parametrize("hidden", ["imported"], indirect=True)
def test_an_error_from_a_signal_handler_is_no_refusal_to_export(hidden, monkeypatch):
    symptom, _ = symptom_of(lambda: hidden(mx.array([1.0, 2.0])))
    with raised_by_a_handler(RuntimeError) as send_signal:
        monkeypatch.setattr(mx, "export_function", send_signal)
        pickling.dumps(symptom)


def test_a_pickled_call_leaves_the_kernels_around_it_as_they_were(hidden):
    with recording(Recorder()):
        mx.compile(lambda x: mx.exp(hidden(mx.abs(-x)) + 1))(mx.ones(2))
    program = prebuild.without_data(traces.process_traces[-1])
    pickled = pickle.loads(pickling.dumps(program))
    here, there = ({kernel.name for kernel in kernel_map.kernels(p)} for p in (program, pickled))
    assert len(here) == 2 and here <= there


@pytest.mark.parametrize("hidden", ["imported"], indirect=True)
def test_the_compiled_questions_of_sampling_run_with_it(hidden):
    symptom, _ = symptom_of(lambda: mx.compile(hidden)(mx.random.uniform(shape=(2,))))
    with Sandbox(Budget(60)) as sandbox:
        outcomes = list(
            sandbox.run(sandbox.cache(like_users=False), compiled_runs.outcomes, [symptom])
        )
    assert outcomes == [(True, True)]


@pytest.mark.slow
def test_a_wrong_kernel_is_isolated_with_one_before_inside_and_after(hidden):
    step = mx.compile(lambda x: mx.exp((mx.abs(hidden(x)) + 1) / -0.0))
    with pytest.raises(mlxnan.NonFiniteError) as raised, mlxnan.watch():
        mx.eval(hidden(step(hidden(mx.ones(2)))))
    fault = raised.value.report.kernel
    assert (fault.cause, [op.op for op in fault.region.ops]) == ("kernel", ["divide"])

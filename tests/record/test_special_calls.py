"""Calls that start a record, or that cannot be seen into."""

import copy
import gc
import pickle
import threading

import mlx.core as mx
import numpy as np
import pytest
from record.comparing import Replayer, bits
from support import needs_mlx

import mlxnan
from mlxnan.record import calls, collectives, patch
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder

# No patch reaches into a staticmethod, so this is as hidden as the op of a C++ extension.
extension = staticmethod(mx.log)


def evaluation_of(function):
    evaluations = []
    with recording(recorder := Recorder(evaluations.append)):
        mx.eval(function())
    return evaluations[-1], recorder


def sources(function):
    evaluation, _ = evaluation_of(function)
    return [held.source for held in evaluation.graph.inputs.values()]


@pytest.fixture
def exported(tmp_path):
    file = str(tmp_path / "negate.mlxfn")
    mx.export_function(file, mx.negative, mx.ones(2))
    return file


def test_loaded_array_keeps_its_name(tmp_path):
    mx.save_safetensors(file := str(tmp_path / "w.safetensors"), {"layer.w": mx.ones(2)})
    evaluation, _ = evaluation_of(lambda: mx.load(file)["layer.w"] * 2)
    (held,) = evaluation.graph.inputs.values()
    assert (held.source, held.name) == ("file", "layer.w")


@pytest.mark.parametrize("name", ["array", "asarray", "from_dlpack"])
def test_converted_data_is_data(name):
    if not hasattr(mx, name):
        pytest.skip("this MLX lacks it")
    assert sources(lambda: getattr(mx, name)(np.ones(2, np.float32)) * 2) == ["data"]


def test_unpickled_array_is_data():
    pickled = pickle.dumps(mx.ones(2))
    assert sources(lambda: pickle.loads(pickled) * 2) == ["data"]


def test_deep_copy_stays_linked_to_its_original():
    evaluation, _ = evaluation_of(lambda: copy.deepcopy([mx.ones(2)])[0] * 2)
    assert [node.op for node in evaluation.graph.nodes] == [
        "ones",
        "array.__copy__",
        "array.__mul__",
    ]


@pytest.mark.parametrize("name", ["all_gather", "all_max", "all_min", "all_sum", "sum_scatter"])
def test_collective_of_one_rank_replays_as_a_copy(name):
    if not hasattr(mx.distributed, name):
        pytest.skip(f"MLX {mx.__version__} has no {name}")
    with recording(Recorder(seen := Replayer())):
        mx.eval(getattr(mx.distributed, name)(mx.arange(4.0)))
    assert seen.ops == {"arange", "array.__copy__"}
    assert seen.replayed == seen.real == bits(mx.arange(4.0))


@pytest.mark.parametrize("name", ["send", "recv", "recv_like"])
def test_messages_between_ranks_are_handled_as_collectives(name):
    assert patch.handler_for(f"distributed.{name}") is collectives.collective


@pytest.mark.parametrize("name", ["metal_kernel", "cuda_kernel", "precompiled_cuda_kernel"])
def test_custom_kernels_are_handled_as_opaque(name):
    """They need a GPU, and `import_function` takes the same path without one."""
    assert patch.handler_for(f"fast.{name}") in (patch.handler_for("import_function"), calls.opaque)


def test_export_is_left_out_of_the_record(tmp_path):
    files = [str(tmp_path / f"{n}.mlxfn") for n in range(2)]
    x = mx.ones(2)
    with recording(recorder := Recorder(Replayer())):
        mx.export_function(files[0], lambda x: x * 2, x)
        with mx.exporter(files[1], lambda x: x * 2) as export:
            export(x)
    assert recorder.ops == 0
    assert [mx.import_function(file)(x)[0].tolist() for file in files] == [[2, 2], [2, 2]]


def test_imported_function_replays_and_is_listed(exported):
    with recording(recorder := Recorder(seen := Replayer())):
        mx.eval(mx.import_function(exported)(mx.ones(2)))
    assert seen.ops == {"ones", "opaque"}
    assert seen.replayed == seen.real
    assert [frame.file for frame in recorder.unseen] == [__file__]


def test_imported_function_is_never_just_clean(exported):
    report = mlxnan.explain(lambda: mx.import_function(exported)(mx.ones(2)))
    assert not report.found
    assert "could not see into 1 call" in report.headline


OLD = mx.ones(2)


def _rebound():
    h = mx.ones(2) * 2
    h = extension.__func__(h)
    return h + 1


def _evaluated_out_of_sight():
    first = extension.__func__(OLD)
    mx.eval(extension.__func__(first))
    return first + 1


class _Wrapper:
    def __mlx_array__(self):
        return mx.log(OLD)


HIDDEN = {
    "rebound": _rebound,
    "of an old array": lambda: extension.__func__(OLD) + 1,
    "evaluated out of sight": _evaluated_out_of_sight,
    "in a transform": lambda: mx.grad(lambda x: extension.__func__(x).sum())(mx.ones(2)),
    "__mlx_array__": lambda: mx.exp(_Wrapper()) + 1,
}


@pytest.mark.parametrize("function", HIDDEN.values(), ids=HIDDEN)
def test_result_of_a_hidden_op_is_unseen(function):
    evaluation, recorder = evaluation_of(function)
    assert [held.source for held in evaluation.graph.inputs.values()] == ["unseen"]
    assert {frame.file for frame in recorder.unseen} == {__file__}


def test_nan_from_a_hidden_op_is_not_blamed_on_an_input():
    report = mlxnan.explain(lambda x: extension.__func__(x * -1) + 1, (mx.ones(2),))
    assert report.found
    assert report.unseen
    assert report.origin is None


def test_lazy_array_from_before_the_recording_is_given():
    lazy = mx.exp(mx.ones(2))
    assert sources(lambda: lazy + 1) == ["given"]


def test_random_state_is_data_even_when_the_program_reads_it():
    assert sources(lambda: mx.random.seed(1) or mx.random.state[0] + 1) == ["data"]


def test_batch_from_another_thread_is_given_and_a_hidden_op_still_unseen():
    def program():
        batches = []
        loader = threading.Thread(target=lambda: batches.append(mx.array([1.0, 2.0])))
        loader.start()
        loader.join()
        return batches[0] + extension.__func__(OLD)

    assert sorted(sources(program)) == ["given", "unseen"]


def test_frozen_heap_is_recorded_and_its_arrays_are_given():
    mx.eval(OLD)
    gc.freeze()
    try:
        assert sources(lambda: mx.exp(OLD) + 1) == ["given"]
    finally:
        gc.unfreeze()


@needs_mlx("0.29.0", "this check")
def test_at_without_an_index_is_refused_as_it_is_alone():
    def refusal():
        with pytest.raises(ValueError) as caught:
            mx.array(1).at.add(1)
        return str(caught.value)

    alone = refusal()
    with recording(Recorder()):
        assert refusal() == alone

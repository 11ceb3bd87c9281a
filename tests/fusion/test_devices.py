"""Reproducers, children and moved captures keep each op on a device that can run it."""

import pickle

import mlx.core as mx
import numpy as np
import pytest
from support import needs_gpu

import mlxnan
from mlxnan.checks import compare
from mlxnan.fusion.reproducer import Plan, Script
from mlxnan.graph.nodes import Graph
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder
from mlxnan.replay import pickling
from mlxnan.replay.program import Program, is_unordered


def program_of(function):
    evaluations = []
    with recording(Recorder(evaluations.append)):
        mx.eval(function())
    graph = evaluations[0].graph
    arguments = {var: held.array for var, held in graph.inputs.items()}
    return Program(Graph({}, graph.nodes), arguments, evaluations[0].wanted)


def log_of_an_inverse(x):
    with mx.stream(mx.cpu):
        inverse = mx.linalg.inv(x)
    return mx.log(-inverse)


def default_device_of_a_failing_script(program):
    before = mx.default_device()
    try:
        with pytest.raises(SystemExit, match="1"):
            exec(Script(Plan(program), "a fault").text, {})
        return mx.default_device()
    finally:
        mx.set_default_device(before)


@needs_gpu
def test_a_reproducer_keeps_each_ops_device_and_the_default():
    mixed = program_of(lambda: log_of_an_inverse(mx.eye(2)))
    assert default_device_of_a_failing_script(mixed) == mx.Device(mx.gpu)
    with mx.stream(mx.cpu):
        on_the_cpu = program_of(lambda: mx.log(-mx.ones(2)))
    assert default_device_of_a_failing_script(on_the_cpu) == mx.Device(mx.cpu)


@needs_gpu
def test_a_capture_that_moves_to_the_gpu_leaves_behind_what_cannot_run_there(tmp_path):
    with mx.stream(mx.cpu), pytest.raises(mlxnan.NonFiniteError) as raised:
        mlxnan.compile(lambda x: mx.sqrt(mx.linalg.qr(x)[1] - 9), capture=tmp_path)(mx.eye(2))
    report = mlxnan.load(raised.value.report.capture).replay(device="gpu")
    assert report.origin.op == "sqrt"


def test_a_strided_float64_array_arrives_whatever_the_default_device():
    with mx.stream(mx.cpu):
        array = mx.arange(6).astype(mx.float64).reshape(2, 3).T
        sent = pickling.dumps(array)
    assert np.array_equal(pickle.loads(sent), array)


@needs_gpu
def test_only_a_scatter_add_on_the_gpu_is_unordered():
    def gradient():
        return mx.grad(lambda w: w[mx.array([0, 0, 1])].sum())(mx.ones(2))

    assert is_unordered(program_of(gradient))
    assert not is_unordered(program_of(lambda: mx.ones(2)[mx.array([0, 0, 1])]))
    with mx.stream(mx.cpu):
        assert not is_unordered(program_of(gradient))


def test_runs_agree_as_far_as_two_eager_runs_do():
    eager, other = mx.array([1.0, 2.0]), mx.array([1.0, 2.02])
    assert not compare.close(other, eager, again=eager)
    assert compare.close(other, eager, again=mx.array([1.01, 2.0]))

import mlx.core as mx
import pytest

import mlxnan


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(0)


@pytest.fixture
def captured(tmp_path, uncompiled):
    """Runs a function under `watch`, and gives the report that its alarm raised."""

    def run(function, *args, **options):
        with (
            pytest.raises(mlxnan.NonFiniteError) as alarm,
            mlxnan.watch(capture=tmp_path / "captures", **options),
        ):
            mx.eval(function(*args))
        return alarm.value.report

    return run

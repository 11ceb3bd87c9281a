import mlx.core as mx
import pytest
from checks.emulator import Emulator, why_unavailable

from mlxnan.checks import cpu, metal, paths, plain


@pytest.fixture(scope="session")
def shared_emulator(tmp_path_factory):
    if reason := why_unavailable():
        pytest.skip(reason)
    return Emulator(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def emulator(shared_emulator, monkeypatch):
    """Send the kernels to the emulator, which keeps what it has built from test to test."""
    monkeypatch.setattr(mx.fast, "metal_kernel", shared_emulator.metal_kernel)
    shared_emulator.launched.clear()
    shared_emulator.copied_bytes = 0
    metal.kernel.cache_clear()
    yield shared_emulator
    metal.kernel.cache_clear()


@pytest.fixture
def plant(emulator, monkeypatch):
    """A function that changes one piece of text in a kernel's source."""

    def plant(file, right, wrong):
        read = metal.read_source
        assert right in read(file)
        monkeypatch.setattr(
            metal, "read_source", lambda f: read(f).replace(right, wrong) if f == file else read(f)
        )
        metal.kernel.cache_clear()

    return plant


@pytest.fixture
def kernels(request):
    """Real kernels on a Metal GPU, and emulated ones elsewhere."""
    if not mx.metal.is_available():
        request.getfixturevalue("emulator")


@pytest.fixture
def first_use_on_metal(kernels, monkeypatch):
    monkeypatch.setattr(paths, "_device_path", lambda: metal)
    monkeypatch.setattr(paths, "_metal_path", metal)
    monkeypatch.setattr(paths, "_unchecked", set(paths.KERNELS))


@pytest.fixture
def nothing_is_small(monkeypatch):
    """Send arrays of every size to the device's own path."""
    monkeypatch.setattr(paths, "SMALL", -1)


@pytest.fixture(params=[cpu, plain, metal], ids=["cpu", "plain", "metal"])
def path(request, monkeypatch, nothing_is_small):
    """Each path in turn, behind the public functions. A fallback warns, which fails the test."""
    monkeypatch.setattr(paths, "_device_path", lambda: request.param)
    monkeypatch.setattr(paths, "_metal_path", metal)
    if request.param is metal:
        request.getfixturevalue("kernels")
        yield metal
    else:
        # A GPU's own ops may flush subnormals, which these tests hold to exact values.
        with mx.stream(mx.cpu):
            yield request.param

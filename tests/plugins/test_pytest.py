"""`pytest --mlxnan`, through pytest itself."""

import re
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest
from support import python, write

import mlxnan

SUITE = """
    import unittest
    from concurrent.futures import ThreadPoolExecutor

    import mlx.core as mx
    import pytest

    import mlxnan

    def root(value):
        return mx.sqrt(mx.array([value, 4.0]))

    sample = mx.compile(lambda x: mx.log(x).argmax())

    @pytest.fixture
    def lazy():
        return root(-1.0)

    @pytest.fixture
    def with_gaps():
        mx.eval(x := mx.array([1, float("nan")]) * 2)
        return x

    def test_fails_allclose():
        assert mx.allclose(root(-1.0), mx.array([1.0, 2.0]))

    def test_passes_after_a_failure():
        assert root(1.0).tolist() == [1, 2]

    def test_fails_though_it_asserts_only_a_shape(lazy):
        mx.eval(lazy)
        assert lazy.shape == (2,)

    def test_fails_though_it_catches():
        try:
            print(root(-1.0))
        except Exception:
            pass

    def test_fails_in_a_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: root(-1.0).tolist())

    def test_fails_in_a_compiled_function():
        assert sample(mx.array([1.0, -1.0])).item() in (0, 1)

    class TestCase(unittest.TestCase):
        def test_fails_in_unittest(self):
            self.assertTrue(mx.allclose(root(-1.0), mx.ones(2)))

        def test_fails_at_once_in_unittest(self):
            print(root(-1.0))

    def test_passes_with_missing_values(with_gaps):
        assert mx.nan_to_num(with_gaps).sum().item() == 2

    @pytest.mark.no_mlxnan
    def test_passes_unwatched():
        assert mx.isnan(root(-1.0))[0]

    def test_passes_with_its_own_watch():
        with pytest.raises(mlxnan.NonFiniteError), mlxnan.watch():
            print(root(-1.0))

    @pytest.mark.parametrize("end", [pytest.fail, pytest.skip])
    def test_fails_after_its_own_check(end):
        if mx.isnan(y := root(-1.0)).any():
            end("not finite")

    def test_fails_a_bound():
        y = root(-1.0)
        assert y.sum() < 9

    def test_own_failure():
        assert root(1.0).size == 3
    """


def run(folder, *args):
    """The finished process, and the text of each test's failure."""
    plugin = {"PYTHONPATH": str(Path(mlxnan.__file__).parents[1])}
    options = "-p", "pytest_mlxnan", "--strict-markers", "--junitxml=out.xml"
    done = python(folder, "-m", "pytest", *options, *args, env=plugin)
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    return done, {case.get("name"): "".join(case.itertext()) for case in cases}


@pytest.mark.parametrize(
    "workers", [[], pytest.param(["-n", "1", "-v"], marks=pytest.mark.slow)], ids=["alone", "xdist"]
)
def test_each_test_with_a_fault_fails_with_the_report_and_the_others_go_on(tmp_path, workers):
    done, texts = run(tmp_path, "--mlxnan", *workers, write(tmp_path, SUITE, "test_it.py"))
    assert done.returncode == 1 and len(texts) == 15, done.stdout + done.stderr
    assert "assert 2 == 3" in texts.pop("test_own_failure")
    for name, text in texts.items():
        assert bool(re.match(r"(Failed: )?NaN in (sqrt|log)", text)) == ("fails" in name), text
        assert bool(text) == ("fails" in name), text
    assert "test_it.py:10 in root" in texts["test_fails_allclose"]
    assert "test_it.py:24:\n  assert mx.allclose" in texts["test_fails_allclose"]
    assert "sqrt(maximum(" in texts["test_fails_allclose"]
    assert "NonFiniteError" not in texts["test_fails_a_bound"]
    assert ("shows the whole report" in done.stdout) == ("-v" not in workers)
    assert not re.search(r"mlxnan/|contextlib|pluggy/|Warning", done.stdout + done.stderr)


def test_without_the_option_it_does_not_import_mlx(tmp_path):
    source = """
        import sys, pytest

        @pytest.mark.no_mlxnan
        def test_it():
            assert "pytest_mlxnan" in sys.modules and not {"mlx", "mlxnan"} & set(sys.modules)
        """
    done, _ = run(tmp_path, write(tmp_path, source, "test_it.py"))
    assert done.returncode == 0, done.stdout

import shutil
from pathlib import Path

import pytest
from support import python

STEP = Path(__file__).with_name("training_step.py")


@pytest.fixture
def empty_cache(tmp_path):
    """The environment of a process whose kernel cache starts empty, and is nobody else's."""
    (tmp_path / "temp").mkdir()
    return {"TMPDIR": str(tmp_path / "temp")}


@pytest.fixture(scope="session")
def kernels_of_the_step(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    assert python(folder, STEP, env={"TMPDIR": str(folder)}).returncode == 0
    return folder


@pytest.fixture
def warm_cache(empty_cache, kernels_of_the_step):
    """As `empty_cache`, after one healthy run of the training step."""
    shutil.copytree(kernels_of_the_step, empty_cache["TMPDIR"], dirs_exist_ok=True)
    return empty_cache

import gc

import pytest


@pytest.fixture
def no_collection():
    """Freeing other tests' garbage would change the memory in use, and run their finalisers."""
    gc.disable()
    yield
    gc.enable()

import mlx.core as mx
import pytest


@pytest.fixture
def uncompiled():
    """For tests of what does not depend on fusion: each new fused kernel takes a second."""
    mx.disable_compile()
    yield
    mx.enable_compile()

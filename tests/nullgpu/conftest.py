import pytest


@pytest.fixture
def cold_cache():
    """No kernel has been built or tuned, and no product timed."""
    from torch._inductor.utils import fresh_cache

    with fresh_cache():
        yield

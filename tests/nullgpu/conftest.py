import pytest


@pytest.fixture
def cold_cache():
    """Run the test with an empty Inductor cache, so that no kernel has been built or tuned and no product timed."""
    from torch._inductor.utils import fresh_cache

    with fresh_cache():
        yield

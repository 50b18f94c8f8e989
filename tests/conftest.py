"""Settings that make the suite faster, and change no result."""

import gc

import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(scope="session", autouse=True)
def lean_process():
    """Idle BLAS threads spin on the other workers' cores, and each full collection walks all imported modules."""
    gc.freeze()
    gc.set_threshold(50_000)
    with threadpool_limits(1):
        yield

import pytest

from robench.nn import compute
from robench.nn.allocator import tune_allocator


@pytest.fixture(autouse=True)
def _as_on_the_command_line():
    tune_allocator()
    with compute.one_thread():
        yield

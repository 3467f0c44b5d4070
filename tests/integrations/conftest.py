import pytest


@pytest.fixture(autouse=True)
def only_on_cpu(device):
    if device != "cpu":
        pytest.skip("these trainers place their own tensors; tests/cuda has one on a GPU")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """It keeps the first trainer's precision for the whole process."""
    yield
    state = pytest.importorskip("accelerate.state")
    state.AcceleratorState._reset_state(reset_partial_state=True)

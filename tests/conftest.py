import contextlib
import gc
import os

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        is_second_run = "compiler" in item.fixturenames and item.get_closest_marker("inductor")
        if is_second_run and not item.get_closest_marker("needs_both_compilers"):
            item.add_marker("slow")


def pytest_collection_finish():
    # Scanning torch's own objects again and again would take a fifth of the suite's time.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, params=DEVICES)
def device(request):
    """Every test runs on each device, as the default one, with a fresh Dynamo and seed."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with contextlib.nullcontext() if request.param == "cpu" else torch.device(request.param):
        yield request.param


@pytest.fixture(params=["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
def compiler(request):
    return request.param


@pytest.fixture
def empty_cache():
    from torch._inductor.utils import fresh_cache

    with fresh_cache():
        torch._dynamo.utils.counters.clear()
        yield torch._dynamo.utils.counters["aot_autograd"]


@pytest.fixture
def child_environment(empty_cache):
    """Without vector instructions, a new process need not try which of them compile."""
    return os.environ | {"ATEN_CPU_CAPABILITY": "default", "OMP_NUM_THREADS": "1"}

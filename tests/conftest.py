import os
import shutil
import subprocess
from contextlib import contextmanager, nullcontext

import pytest
import torch
from hypothesis import settings

from gpu_simulator import DEVICE, simulated_gpu

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def gnuradio():
    python = "/usr/bin/python3"
    found = (
        shutil.which(python)
        and not subprocess.run([python, "-c", "import gnuradio.zeromq"]).returncode
    )
    if not found and not os.environ.get("CI"):
        pytest.skip("GNU Radio is not installed for the system's Python")


@pytest.fixture
def rng():
    return torch.Generator().manual_seed(0)


_GPUS = ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=["cpu", *_GPUS])
def device(request):
    """The CPU, and then each kind of `gpu`."""
    with _opened(request.param) as name:
        yield name


@pytest.fixture(params=_GPUS)
def gpu(request):
    """The device of the simulated GPU, and of a real one."""
    with _opened(request.param) as name:
        yield name


@pytest.fixture
def simulated():
    """The simulated GPU itself, which keeps count of its work."""
    with simulated_gpu() as simulator:
        yield simulator


@contextmanager
def _opened(kind):
    with simulated_gpu() if kind == "simulated" else nullcontext():
        yield DEVICE if kind == "simulated" else kind


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[each for each in items if "gpu" in _marks(each)])
        items[:] = [each for each in items if "gpu" not in _marks(each)]


def _marks(item):
    return {mark.name for mark in item.iter_markers()}

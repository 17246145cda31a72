"""A test that takes `device` runs on the CPU too, as far as that can stand in for a GPU."""

import pytest
import torch

from tensorscope.checks import device_asserts
from tests.gpu.stand_ins import measure_as_on_a_gpu


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    yield torch.device("cuda", torch.cuda.current_device())
    assert torch.ones(3, device="cuda").sum() == 3, "the GPU is still usable"


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda":
        return request.getfixturevalue("gpu")
    monkeypatch.setattr(device_asserts, "_ASSERTING_DEVICE", "cpu")
    return torch.device("cpu")


@pytest.fixture
def deferred(monkeypatch):
    measure_as_on_a_gpu(monkeypatch)

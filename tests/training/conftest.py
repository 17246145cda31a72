import pytest
import torch
from torch.optim import optimizer

from tensorscope.torch_compat.patches import running


def _state():
    scaler = vars(torch.amp.GradScaler)
    hooks = (optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks)
    return scaler["step"], scaler["scale"], [*map(len, hooks)], running.loop, running.tracer


@pytest.fixture(autouse=True)
def a_watch_leaves_nothing_behind():
    before = _state()
    yield
    assert _state() == before

import pytest
import torch
from torch.optim import lr_scheduler, optimizer

from tensorscope.torch_compat.patches import running


def _state():
    owners = (torch.amp.GradScaler, torch.nn.Module, optimizer.Optimizer, lr_scheduler.LRScheduler)
    members = [{k: x for k, x in vars(kind).items() if k != "step"} for kind in owners]
    clips = (torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_)
    inner = [clip.__closure__[0].cell_contents for clip in clips], torch.amp.GradScaler.step
    hooks = (optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks)
    return members, inner, [*map(len, hooks)], running.loop, running.tracer


@pytest.fixture(autouse=True)
def a_watch_leaves_nothing_behind():
    before = _state()
    yield
    assert _state() == before

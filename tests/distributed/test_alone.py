"""What needs a process group, but no second process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tensorscope as ts
from tensorscope.replay.isolation import Isolation


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "talk",
    [
        dist.barrier,
        lambda: dist.broadcast(torch.ones(1), 0),
        lambda: dist.all_gather_object([None], "word"),
        lambda: dist.group.WORLD.allreduce([torch.ones(1)]),
    ],
)
def test_no_collective_starts_even_if_the_model_catches_everything(group, talk):
    def careless():
        try:
            talk()
        except Exception:
            pytest.fail("The model could have gone on with a wrong value.")

    before = group._get_sequence_number_for_group()
    with pytest.raises(ts.ReplayError, match="collective"), Isolation():
        careless()
    assert group._get_sequence_number_for_group() == before
    talk()
    assert group._get_sequence_number_for_group() > before


def test_a_collective_in_the_backward_pass_is_stopped(group):
    def model(x):
        y = x * 2
        y.register_hook(lambda gradient: dist.all_reduce(gradient.clone()))
        return y.sum()

    with pytest.raises(ts.ReplayError, match="uses allreduce"):
        ts.trace(model, torch.ones(2, requires_grad=True)).backward()


def test_sync_batch_norm_is_replayed_only_in_eval_mode(group):
    model = nn.SyncBatchNorm(3)
    with pytest.raises(ts.ReplayError, match="SyncBatchNorm"):
        ts.trace(model, torch.randn(4, 3)).value(0)
    trace = ts.trace(model.eval(), torch.randn(4, 3))
    assert trace.value(len(trace.steps) - 1).equal(trace.output)

"""What needs a process group, but no second process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel, distributed

import tensorscope as ts
from tensorscope.replay.isolation import Isolation
from tests.gpu.stand_ins import FailingDevice, measure_as_on_a_gpu
from tests.training import loops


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


def test_ddp_with_device_ids_is_replayed(group, monkeypatch):
    """DDP refuses `device_ids` for a model on the CPU, so it gets them afterwards."""
    move = distributed._to_kwargs

    def to_the_cpu(args, kwargs, device, side_stream):
        return move(args, kwargs, torch.device("cpu"), side_stream)

    monkeypatch.setattr(distributed, "_to_kwargs", to_the_cpu)
    ddp = DistributedDataParallel(nn.Bilinear(4, 4, 2))
    ddp.device_ids = [0]
    trace = ts.trace(ddp, torch.randn(3, 4), input2=torch.randn(3, 4))
    assert torch.equal(trace.value(0), trace.output)


@pytest.mark.parametrize("iteration", [0, 4])
@pytest.mark.parametrize("error", [RuntimeError, dist.DistBackendError])
def test_a_device_assert_is_saved(group, error, iteration, monkeypatch, tmp_path):
    device, model = FailingDevice(monkeypatch), loops.Net()

    def batches():
        for number, batch in enumerate(loops.batches(6)):
            if number == iteration:
                model.head.register_forward_pre_hook(lambda *_: device.fail(error))
            yield batch
            yield batch

    watching = ts.load(model).watch(tmp_path, keep_batch=True)
    with pytest.raises(error, match="device-side assert") as raised, watching as watch:
        loops.accumulating(model, batches())
    assert raised.value is device.error
    saved = ts.open(watch.path)
    assert list(saved.findings.check) == ["device-assert"]
    assert list(saved.findings.module) == ["head"]
    assert "another" not in saved.report()


def test_a_rank_names_its_first_nan_without_its_statistics(group, monkeypatch):
    measure_as_on_a_gpu(monkeypatch)
    model = loops.Net()
    model.head.register_forward_hook(lambda *_: dist.barrier())  # which rules a replay out
    with pytest.raises(FloatingPointError), ts.load(model).watch() as watch:
        loops.plain(model, loops.batches(5, {4: loops.BAD_LOSS}))
    assert "`gate` is the first module to return a NaN" in watch.trace.report()

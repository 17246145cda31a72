"""Memory per step, and running out of it."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import tensorscope as ts
from tensorscope.torch_compat import cuda
from tensorscope.torch_compat.nesting import main_tensors
from tests.saved.sameness import assert_same_views, reopened
from tests.zoo import Lambda, noted

KIB = 1024
TOO_MANY = 1 << 46  # float32 elements: more than any address space

# As torch 2.11 words it.
CUDA_MESSAGE = (
    "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 79.19 GiB of "
    "which 3.06 MiB is free. Including non-PyTorch memory, this process has 79.18 GiB memory in "
    "use. Of the allocated memory 78.50 GiB is allocated by PyTorch, and 1.97 MiB is reserved by "
    "PyTorch but unallocated."
)


class Scales(TorchFunctionMode):
    """For each op that gives tensors, the bytes of those that share no operand's storage."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        old = {x.untyped_storage().data_ptr() for x in main_tensors((args, kwargs))}
        if made := main_tensors(result):
            new = (x for x in made if x.untyped_storage().data_ptr() not in old)
            self.sizes.append(sum(x.nbytes for x in new))
        return result


def views_and_copies(x):
    turned = (x * 2).relu_().transpose(0, 1)
    yield turned.reshape(-1), turned.reshape(6, 2, 2), turned.contiguous(), turned.flatten(1)
    yield x.reshape(2, -1), x.contiguous(), x.flatten(), x[:, ::2].reshape(-1), x[:2, :5].flatten()
    yield x[0], x[..., None], x[[0, 1]], x[:, (0, 1)], x[x > 0], x[1:, torch.tensor([0])]
    yield x.float(), x.half(), x.to(x.device), x.to(x.device, copy=True), x.clone(), x.detach()
    yield x.expand(9, 4, 6), x.chunk(2), x.max(0), x.T, torch.add(x, 1, out=torch.empty_like(x))
    yield F.dropout(x), F.dropout(x, training=False), F.dropout(x, 0.0), F.relu(-x, inplace=True)


def test_a_step_is_charged_for_new_memory_only(device, tmp_path):
    x = torch.randn(4, 6, device=device)
    with Scales() as scales:
        list(views_and_copies(x))
    trace = ts.trace(lambda x: list(views_and_copies(x)), x)
    assert list(trace.steps.memory) == scales.sizes
    assert_same_views(reopened(trace, tmp_path), trace)


def test_the_allocators_count_follows_tensors_coming_and_going(gpu, tmp_path):
    def grow_and_shrink():
        large = torch.ones(KIB, KIB, 16, device=gpu)
        total = large.sum()
        del large
        return total + 1

    gc.collect()
    before = torch.cuda.memory_allocated()
    assert cuda.allocated(gpu.index) == before
    trace = ts.trace(grow_and_shrink)
    mebibytes = (trace.steps.allocated - before) / KIB**2
    assert list(mebibytes) == pytest.approx([64, 64, 0], abs=2)
    assert noted(trace, "launching")
    assert_same_views(reopened(trace, tmp_path), trace)


def stack(device, end):
    layers = (nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(3))
    return Lambda(lambda m, x: end(m.h(x)), h=nn.Sequential(*layers)).to(device)


class Exhausted(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.sigmoid:
            raise torch.OutOfMemoryError(CUDA_MESSAGE)
        return super().__torch_function__(func, types, args, kwargs)


def exhaust(x):
    return torch.sigmoid(x.as_subclass(Exhausted))


def test_a_real_failure_gives_the_size_asked_for_and_the_largest_tensors(device):
    trace = ts.trace(stack(device, lambda x: x.new_empty(TOO_MANY)), torch.ones(256, 64).to(device))
    [row] = trace.findings.itertuples()
    assert (row.check, row.op, row.step, row.cause_step) == ("out-of-memory", "new_empty", 6, 6)
    assert f"It asked for 256 TiB on {device}" in row.details
    assert "192 KiB in 3 of (256, 64) float32, the first from step 1, `relu`" in row.details
    assert "64 KiB in the input" in row.details
    assert "16 KiB in the parameter `h.0.0.weight`" in row.details


def test_the_step_that_holds_the_most_is_the_cause(device):
    trace = ts.trace(stack(device, exhaust), torch.ones(64 * KIB, 64, device=device))
    [row] = trace.findings.itertuples()
    assert isinstance(trace.error, torch.OutOfMemoryError)
    assert "It asked for 20 MiB" in row.details
    assert "3.06 MiB free and 78.5 GiB in tensors" in row.details
    assert "48 MiB in activations, 16 MiB in inputs and 48.8 KiB in parameters" in row.details
    assert (row.op, row.cause_step) == ("sigmoid", 1)
    assert "no_grad" in row.hint


def test_without_gradients_only_what_is_still_alive_is_listed(device):
    with torch.no_grad():
        trace = ts.trace(stack(device, exhaust), torch.ones(64 * KIB, 64, device=device))
    [row] = trace.findings.itertuples()
    assert "16 MiB in (65536, 64) float32 from step 5" in row.details
    assert "no_grad" not in row.hint


def test_explaining_does_not_run_a_checkpoint_again(device):
    calls = []

    def block(x):
        calls.append(1)
        return x.exp().exp()

    x = torch.ones(256, requires_grad=True, device=device)
    trace = ts.trace(lambda x: checkpoint(block, x, use_reentrant=False).new_empty(TOO_MANY), x)
    assert list(trace.findings.check) == ["out-of-memory"]
    assert calls == [1]


def test_a_failure_after_backward_is_explained(device):
    scope = ts.load(stack(device, torch.sum))

    def train():
        loss = scope.model(torch.ones(256, 64, device=device))
        loss.backward()
        loss.new_empty(TOO_MANY)

    with pytest.raises(RuntimeError), scope.record() as trace:
        train()
    assert list(trace.findings.check) == ["out-of-memory"]
    assert "relu" not in trace.findings.details[0]


def test_a_weight_that_was_updated_is_still_a_weight(device):
    def update(m):
        with torch.no_grad():
            m.table.add_(1)[0].zero_()
        return m.table.new_empty(TOO_MANY)

    trace = ts.trace(Lambda(update, table=nn.Parameter(torch.ones(KIB, 4))).to(device))
    assert "The run held 16 KiB in parameters." in trace.findings.details[0]


def test_the_trace_lets_go_of_the_memory(device):
    held = []

    def end(x):
        held.append(weakref.ref(x))
        return x.new_empty(TOO_MANY)

    trace = ts.trace(stack(device, end), torch.ones(256, 64, device=device))
    assert list(trace.findings.check) == ["out-of-memory"]
    assert held[0]() is None


def test_the_debugger_explains_it_while_paused(device):
    scope = ts.load(stack(device, lambda x: x.new_empty(TOO_MANY)))
    debugger = scope.debug(torch.ones(256, 64, device=device))
    debugger.resume()
    assert "3 of (256, 64)" in debugger.trace.findings.details[0]
    debugger.stop()


def test_pythons_own_memory_error_counts():
    trace = ts.trace(lambda x: (x * 2, bytearray(1 << 60)), torch.ones(4))
    assert list(trace.findings.check) == ["out-of-memory"]
    assert "It asked for more memory on cpu" in trace.findings.details[0]

"""A profile on a real GPU: its kernels' formulas, its allocator and its events."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tensorscope as ts


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION])
def test_attention(gpu, backend):
    def attend(x):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(x, x, x)

    x = torch.randn(2, 4, 64, 32, device=gpu, dtype=torch.float16, requires_grad=True)
    profile = ts.load(attend).profile(x, backward=True, repeats=1)
    assert profile.flops == 4 * 2 * 4 * 64 * 64 * 32
    assert (profile.backward_flops, profile.gaps) == (2 * profile.flops, [])


def test_a_recurrent_layer(device):
    model, x = nn.LSTM(8, 16, 2).to(device), torch.randn(5, 3, 8, device=device)
    profile = ts.load(model).profile(x.requires_grad_(), backward=True, repeats=1)
    assert profile.flops == 2 * 5 * 3 * 4 * 16 * ((8 + 16) + (16 + 16))
    assert (profile.backward_flops, profile.gaps) == (2 * profile.flops, [])


def test_the_peak_is_the_allocators(gpu):
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).to(gpu)
    x = torch.randn(512, 256, device=gpu)
    profile = ts.load(model).profile(x, backward=True, repeats=1)
    torch.cuda.reset_peak_memory_stats(gpu)
    before = torch.cuda.memory_allocated(gpu)
    output = model(x)
    output.sum().backward()
    expected = torch.cuda.max_memory_allocated(gpu) - before
    assert profile.peak_bytes == pytest.approx(expected, rel=0.1)
    assert set(profile.alive.kind) >= {"saved", "gradient"}


def test_a_long_kernel_is_charged_to_its_own_step_both_ways(gpu):
    """Timing the launches would charge it to the op that waits for it."""
    x = torch.randn(4096, 4096, device=gpu, requires_grad=True)
    steps = ts.load(lambda x: (x @ x)[:1].cpu().sum()).profile(x, backward=True).steps
    assert steps.op[steps.seconds.idxmax()] == steps.op[steps.backward_seconds.idxmax()] == "matmul"

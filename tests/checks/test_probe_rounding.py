"""The probe neither blames rounding nor reports it as a leak, and still finds small leaks.

The kernels here round by their batch size, or differently at each call, on any processor.
"""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tests.checks.sketches import Net, noise, verdicts

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
X = noise(6, 7, 16)
PROBED = "Probed for determinism, batch leaks and causality."


def one_step_off(x, seed):
    """Each element is moved to a neighbouring number, up or down."""
    up = torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)) < 0.5
    return x.nextafter(torch.where(up, torch.inf, -torch.inf).to(x.dtype))


@torch.library.custom_op("probe_tests::by_rows", mutates_args=())
def by_rows(x: torch.Tensor) -> torch.Tensor:
    """As a matrix product does with AVX-512."""
    return one_step_off(x, len(x))


@torch.library.custom_op("probe_tests::grouped", mutates_args=())
def grouped(x: torch.Tensor) -> torch.Tensor:
    """As a fused mixture of experts does, whose routing is inside the op."""
    return one_step_off(x, int((x > 0).sum()))


@torch.library.custom_op("probe_tests::atomic", mutates_args=())
def atomic(x: torch.Tensor) -> torch.Tensor:
    """As a CUDA kernel does that adds with atomics."""
    return one_step_off(x, int.from_bytes(os.urandom(4)))


def routed(m, x):
    out, chosen = torch.zeros_like(x), x[..., 0] > 0
    out[chosen] = by_rows(m.down(F.gelu(by_rows(m.up(x[chosen])))))
    return out


def in_sorted_order(m, x):
    order = x[..., 0].flatten().argsort()
    return by_rows(x.flatten(0, 1)[order])[order.argsort()].view(x.shape)


def in_lower_precision(m, x):
    out, chosen = torch.zeros_like(x), x[..., 0] > 0
    out[chosen] = by_rows(x[chosen].bfloat16()).to(x.dtype)
    return out


ROUNDING = {
    "routed": routed,
    "sorted": in_sorted_order,
    "fused": lambda m, x: grouped(x),
    "mixed precision": in_lower_precision,
}


def amplified(x):
    """A step of one in the last bit becomes a difference of order one."""
    return (x.double() / torch.finfo(x.dtype).eps).sin().to(x.dtype)


def probe(body, dtype, budget=None, x=X, **options):
    model = Net(body, up=nn.Linear(16, 32), down=nn.Linear(32, 16)).to(dtype).eval()
    scope = ts.load(model)
    scope.budget = scope.budget if budget is None else budget
    trace = scope.probe(x.to(dtype), **options)
    assert trace.error is None
    return trace


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rounding", ROUNDING.values(), ids=ROUNDING)
class TestRoundingThatDependsOnTheOtherSamples:
    def test_it_is_no_leak_however_it_is_amplified(self, rounding, dtype):
        trace = probe(lambda m, x: amplified(rounding(m, x)), dtype, causal_axis=1)
        assert (verdicts(trace), trace.notes) == ([], [PROBED])

    def test_it_is_not_blamed_for_a_batch_leak(self, rounding, dtype):
        trace = probe(lambda m, x: amplified(rounding(m, x)).cumsum(0), dtype)
        assert verdicts(trace) == ["batch-leak cumsum"]

    def test_it_is_not_blamed_for_a_future_leak(self, rounding, dtype):
        trace = probe(lambda m, x: rounding(m, x).softmax(1), dtype, causal_axis=1)
        assert verdicts(trace) == ["future-leak softmax"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_maximum_that_cancels_is_not_blamed(dtype):
    trace = probe(lambda m, x: (x - x.max()).softmax(-1).cumsum(0), dtype)
    assert verdicts(trace) == ["batch-leak cumsum"]


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float64, 1e-7), (torch.float32, 1e-4), (torch.float16, 0.05), (torch.bfloat16, 0.05)],
)
def test_a_small_leak_is_found_beside_rounding(dtype, size):
    def body(m, x):
        out = routed(m, x) + x
        return out + size * out.mean(0)

    assert verdicts(probe(body, dtype)) == ["batch-leak mean"]


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_real_leak_as_small_as_rounding_is_found_once_it_is_amplified(dtype):
    def body(m, x):
        return amplified(x + torch.finfo(dtype).eps * x.mean(0))

    assert verdicts(probe(body, dtype)) == ["batch-leak mean"]


def test_a_mean_that_hardly_moves_is_no_rounding():
    trace = probe(lambda m, x: x - x.mean((0, 1)), torch.bfloat16, x=noise(6, 400, 16) + 5)
    assert verdicts(trace) == ["batch-leak mean"]


def test_a_mask_that_is_too_mild_leaks():
    def body(m, x):
        return F.scaled_dot_product_attention(x, x, x, torch.full((7, 7), -7.0).triu(1))

    trace = probe(body, torch.float32, causal_axis=1)
    assert verdicts(trace) == ["future-leak scaled_dot_product_attention"]


@pytest.mark.parametrize("dtype", DTYPES)
class TestAKernelThatVaries:
    def test_it_is_no_finding_while_it_stays_small(self, dtype):
        assert verdicts(probe(lambda m, x: atomic(x), dtype, causal_axis=1)) == []

    def test_it_is_not_blamed_for_a_leak(self, dtype):
        assert verdicts(probe(lambda m, x: atomic(x).roll(1, 0), dtype)) == ["batch-leak roll"]

    def test_it_is_not_blamed_for_dropout(self, dtype):
        trace = probe(lambda m, x: x * torch.rand_like(atomic(x)).round() + atomic(x), dtype)
        assert verdicts(trace) == ["not-repeatable rand_like"]

    def test_once_amplified_it_is_blamed_and_leaks_are_still_told_apart(self, dtype):
        trace = probe(lambda m, x: amplified(atomic(x)), dtype, causal_axis=1)
        assert (verdicts(trace), trace.notes) == (["not-repeatable atomic"], [PROBED])
        assert "as small as rounding" in trace.findings.details[0]
        trace = probe(lambda m, x: amplified(atomic(x)).cumsum(0), dtype)
        assert verdicts(trace) == ["not-repeatable atomic", "batch-leak cumsum"]


def test_a_finding_beyond_the_budget_says_that_it_may_be_rounding():
    def body(m, x):
        return routed(m, x).cumsum(0)

    assert "may be rounding" in probe(body, torch.float32, budget=100).findings.cause[0]
    assert "may be rounding" not in probe(body, torch.float32).findings.cause[0]


def test_no_view_of_a_parameter_is_corrected():
    """Each run picks another of two rows that differ only in their last bits."""
    weight = nn.Parameter(torch.stack([X[0, 0], one_step_off(X[0, 0], 0)]))
    before, turns = weight.detach().clone(), iter(range(100))
    model = Net(lambda m, x: x.add(m.w[next(turns) % 2]).mul(torch.rand(16)).cumsum(0), w=weight)
    assert "batch-leak cumsum" in verdicts(ts.load(model).probe(X))
    assert torch.equal(weight, before)

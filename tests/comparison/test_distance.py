import math

import pytest
import torch

from tensorscope.comparison.metrics.distance import Tolerance, measure


@pytest.mark.parametrize("shape", [(), (7,), (3, 5), (2, 300_000), (600, 3, 200)])
def test_with_both_tolerances_it_agrees_with_allclose(shape):
    ours = torch.randn(shape, dtype=torch.float64)
    theirs = ours + 1e-3 * torch.randn_like(ours)
    distance = measure(ours, theirs, Tolerance(0, atol=1e-5))
    assert distance.abs_error == (ours - theirs).abs().max()
    assert distance.rel_error == pytest.approx((ours - theirs).norm() / ours.norm())
    assert torch.allclose(theirs, ours, distance.passing_rtol * 1.001, 1e-5)
    assert not torch.allclose(theirs, ours, distance.passing_rtol * 0.999, 1e-5)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_the_default_follows_the_tensors_scale(scale):
    ours = torch.tensor([0.0, 1, -2]) * scale
    assert not measure(ours, ours + 1e-6 * scale, Tolerance(1e-4)).fails
    assert measure(ours, ours + 1e-3 * scale, Tolerance(1e-4)).fails


@pytest.mark.parametrize("mask", [-math.inf, -1e9, torch.finfo(torch.float32).min])
def test_masks_agree_however_they_are_spelled_and_hide_nothing(mask):
    ours, lowest = torch.tensor([1.0, mask]), torch.finfo(torch.float16).min
    assert not measure(ours, torch.tensor([1.0, lowest]).half(), Tolerance(1e-4)).fails
    assert measure(ours, torch.tensor([1.01, mask]), Tolerance(1e-4)).fails
    assert measure(ours, torch.tensor([1.0, 0.0]), Tolerance(1e-4)).fails


def test_an_overflow_downwards_is_no_mask():
    ours = torch.tensor([1.0, -7e4])
    assert measure(ours, ours.half(), Tolerance(0.1)).abs_error == math.inf


@pytest.mark.parametrize("start", [2**60, -(10**9), -(2**63)])
def test_integers_must_be_equal_however_large(start):
    ours = torch.arange(3) + start
    distance = measure(ours, ours + 1, Tolerance(0))
    assert (distance.fails, distance.abs_error) == (True, 1)


def test_a_scale_that_overflows_hides_nothing():
    ours = torch.tensor([1e200, -3e200], dtype=torch.float64)
    assert measure(ours, ours * 2, Tolerance(1e-9)).fails


def test_a_heavy_tail_sets_the_scale_and_the_norm_still_counts():
    ours, noise = torch.ones(10_000).index_fill(0, torch.tensor(0), 100), torch.zeros(10_000)
    tolerance = Tolerance(1e-4, peak_share=0.25)
    assert measure(ours, ours + noise.index_fill(0, torch.tensor(1), 1e-3), Tolerance(1e-4)).fails
    assert not measure(ours, ours + noise.index_fill(0, torch.tensor(1), 1e-3), tolerance).fails
    assert measure(ours, ours + 1e-3, tolerance).fails

import math

import pytest
import torch

import tensorscope as ts
from tensorscope.tracing.statistics import statistics
from tensorscope.views.tensor_summary import heat_map, histogram, whole_plane


def test_the_histogram_is_that_of_the_finite_elements():
    x = torch.randn(50, 40, dtype=torch.float64)
    x[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    bars = histogram(x, statistics(x))
    counts, edges = torch.histogram(x[x.isfinite()], len(bars.counts))
    assert bars.counts == counts.tolist()
    assert bars.edges == pytest.approx(edges.tolist())


def test_sampling_a_large_tensor_draws_none_of_the_users_numbers():
    x, before = torch.ones(3, 1 << 19).cumsum(0), torch.get_rng_state()
    bars = histogram(x, statistics(x))
    assert bars.sampled
    assert [count / sum(bars.counts) for count in bars.counts if count] == pytest.approx(
        [1 / 3] * 3, abs=0.01
    )
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("axes", [(1, 2), (2, 0)])
def test_a_small_plane_is_shown_as_it_is(axes):
    x = torch.randn(3, 4, 5)
    heat = heat_map(x, whole_plane(x, statistics(x), axes), (8, 8))
    assert heat.cells == (x[0] if axes == (1, 2) else x[:, 0].T).tolist()


def test_one_nan_or_spike_in_a_large_tensor_is_in_view():
    x = torch.zeros(4, 301, 1001)
    x[2, 300, 1000], x[2, 0, 0] = math.nan, -7
    heat = heat_map(x, whole_plane(x, statistics(x)), (10, 10))
    assert str(heat.plane) == "[2, 0:301, 0:1001]"
    assert math.isnan(heat.cells[-1][-1])
    assert heat.cells[0][0] == -7


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint16, torch.long, torch.bfloat16, torch.float8_e5m2, torch.cfloat],
)
def test_a_figure_of_any_dtype(dtype):
    figure = ts.show(torch.eye(3).to(dtype), "$name^$").figure()
    assert figure.axes[1].images[0].get_array().tolist() == torch.eye(3).tolist()
    assert figure.get_suptitle().startswith("$name^$ (3, 3)")


def test_a_scalar_has_no_figure():
    with pytest.raises(ts.UsageError, match="several elements"):
        ts.show(torch.tensor(1.0)).figure()

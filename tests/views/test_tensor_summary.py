import base64
import io
import math
import re

import numpy as np
import pytest
import torch
from PIL import Image

import tensorscope as ts
from tensorscope.tracing.statistics import statistics
from tensorscope.views import largest_elements
from tensorscope.views.tensor_summary import heat_map, histogram, summarize, whole_plane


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
    heat = heat_map(x, whole_plane(x, [], axes), (8, 8))
    assert heat.cells == (x[0] if axes == (1, 2) else x[:, 0].T).tolist()


def test_one_nan_or_spike_in_a_large_tensor_is_in_view():
    x = torch.zeros(4, 301, 1001)
    x[2, 300, 1000], x[2, 0, 0] = math.nan, -7
    heat = heat_map(x, whole_plane(x, summarize(x).nonfinite), (10, 10))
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


def pictures(view):
    urls = re.findall(r'src="data:image/png;base64,([^"]+)"', view._repr_html_())
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(x))).convert("RGBA")) for x in urls]


@pytest.mark.parametrize("channels_last", [False, True])
def test_an_image_shows_as_itself(channels_last):
    pixels = torch.randint(256, (20, 30, 3), dtype=torch.uint8)
    normalised = (pixels / 255 - 0.5) / 0.25
    given = normalised if channels_last else normalised.permute(2, 0, 1)[None]
    assert np.array_equal(pictures(ts.show(given))[0][..., :3], pixels.numpy())


def test_a_dim_picture_is_not_stretched_and_one_nan_in_it_shows():
    grey = torch.full((1, 1, 600, 600), 0.2)
    grey[0, 0, 1, 1] = torch.nan
    picture = pictures(ts.show(grey))[0]
    assert (picture[0, 0, :3].tolist(), picture[-1, -1, :3].tolist()) == ([212, 17, 212], [51] * 3)


def test_the_grid_has_the_channel_with_a_nan_when_channels_are_last():
    maps = torch.ones(1, 8, 8, 100)
    maps[0, 3, 3, 70] = torch.nan
    assert "channels 64 to 99 of 100 (axis 3)" in ts.show(maps)._repr_html_()


def test_feature_maps_show_as_a_grid_of_the_sample_with_a_nan():
    maps = torch.zeros(2, 4, 400, 400)
    maps[1, 2, 399, 0], maps[1, 1, 7, 7] = torch.nan, -3
    view = ts.show(maps)
    grid = pictures(view)[0]
    quarters = [y[..., 3].any() for x in np.split(grid, 2) for y in np.split(x, 2, 1)]
    assert quarters == [False, True, True, False]
    assert "sample 1, channels 0 to 3 of 4" in view._repr_html_()
    assert re.search(r"first NaN</td><td>\[1, 2, 399, 0\]", view._repr_html_())


def test_the_largest_elements_are_found_across_pieces(monkeypatch):
    monkeypatch.setattr(largest_elements, "_PIECE", 7)
    x = torch.randn(3, 5, 4).transpose(0, 2)
    x[1, 1, 1] = torch.inf
    expected = x.nan_to_num(0, 0).abs().flatten().topk(5).indices
    found = summarize(x).largest
    assert [np.ravel_multi_index(e.position, x.shape) for e in found] == expected.tolist()
    assert [e.number for e in found] == x.flatten()[expected].tolist()

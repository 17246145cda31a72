"""Resizing, sampling and detection."""

import numpy as np
import pytest

from tests.onnx.ops.draws import seeded
from tests.onnx.ops.forms import agree, ints, written
from tests.onnx.oracle import floats

COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def f32(*numbers):
    return np.array(numbers, np.float32)


@seeded(60)
def test_resize(draw):
    mode, opset = draw("nearest", "linear", "cubic"), draw(11, 13, 19, 19)
    rank = 2 if mode == "cubic" else draw(2, 2, 3)
    x, absent = draw.floats(2, 2, *draw.ints(3, 9, rank)), f32() if opset == 11 else None
    by_opset = {11: ["tf_half_pixel_for_nn"], 13: [], 19: ["half_pixel_symmetric"]}
    attributes = {"coordinate_transformation_mode": draw(*COORDINATES, *by_opset[opset])}
    if mode == "nearest":
        attributes["nearest_mode"] = draw(*ROUNDINGS)
    elif mode == "cubic":
        attributes |= draw.some(cubic_coeff_a=-0.5, exclude_outside=1)
    if mode != "nearest" and opset == 19:
        attributes |= draw.some(antialias=1)
    scales = draw([draw(0.4, 0.5, 0.7, 1, 1.4, 1.5, 3) for _ in range(rank)], [draw(2, 4)] * rank)
    target = draw([f32(1, 1, *scales)], [absent, ints(2, 2, *draw.ints(1, 14, rank))])
    draw.agree("Resize", x, absent, *target, mode=mode, opset=opset, **attributes)


@seeded(12)
def test_resize_on_axes_with_a_crop_or_a_kept_aspect(draw):
    x, sizes = draw.floats(2, 2, *draw.ints(4, 9, 2)), ints(*draw.ints(3, 12, 2))
    options = {"axes": draw([2, 3], [3, 2]), "mode": draw("nearest", "linear")}
    policy = draw("not_larger", "not_smaller")
    draw.agree("Resize", x, None, None, sizes, keep_aspect_ratio_policy=policy, **options)
    roi = np.float32(draw.rng.uniform([-0.2, -0.2, 0.6, 0.6], [0.4, 0.4, 1.2, 1.2]))
    options |= {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    draw.agree("Resize", x, roi, None, sizes, reference=True, **options)


@seeded(12)
def test_resize_before_opset_11(draw):
    x, mode = draw.floats(1, 2, 5, 6), draw("nearest", "linear")
    scales = f32(1, 1, draw(1, 2, 2.5), draw(2, 3))
    draw.agree("Upsample", x, scales=scales.tolist(), mode=mode, opset=7)
    draw.agree("Upsample", x, scales, mode=mode, opset=9)
    draw.agree("Resize", x, f32(1, 1, draw(0.6, 2), draw(0.4, 1.5)), mode=mode, opset=10)


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_doubling_by_nearest_pixels(coordinates, rounding):
    options = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    agree("Resize", floats(1, 1, 3, 4), None, f32(1, 1, 2, 4), **options)


def test_doubling_is_written_as_interpolate():
    source = written("Resize", floats(1, 2, 3, 4), f32(), f32(1, 1, 2, 2), mode="linear")
    assert "F.interpolate(x0, scale_factor=2.0, mode='bilinear')" in source.replace('"', "'")


@seeded(12)
def test_grid_sample(draw):
    rank = draw(2, 2, 3)
    x, grid = draw.floats(2, 2, *draw.ints(3, 5, rank)), draw.floats(2, *[3] * rank, rank)
    mode = draw("linear", "nearest", *["cubic"] * (rank == 2))
    options = {"padding_mode": draw("zeros", "border", "reflection"), "align_corners": draw(0, 1)}
    draw.agree("GridSample", x, grid, mode=mode, **options)


@seeded(10)
def test_non_max_suppression(draw):
    boxes, scores = np.abs(draw.floats(2, 20, 4)), draw.floats(2, 3, 20).round(1)
    limits = ints(draw(0, 3, 2**63 - 1)), f32(draw(0, 0.1, 0.5)), draw(None, f32(0.3))
    draw.agree("NonMaxSuppression", boxes, scores, *limits, center_point_box=draw(0, 1))


@seeded(12)
def test_regions(draw):
    x, count = draw.floats(2, 3, 8, 9), draw(1, 4)
    starts, batches = draw.floats(count, 2) * 3 + 3, ints(*draw.ints(0, 1, count))
    rois, scale = np.hstack([starts, starts + np.abs(draw.floats(count, 2)) * 6]), draw(0.5, 1.0)
    options = {"mode": draw("avg", "max"), "sampling_ratio": draw(0, 1, 2), "opset": draw(10, 16)}
    options |= {"output_height": 2, "output_width": 3, "spatial_scale": scale}
    draw.agree("RoiAlign", x, rois, batches, **options)
    rows = np.hstack([f32(*batches)[:, None], rois])
    draw.agree("MaxRoiPool", x, rows, pooled_shape=[2, 3], spatial_scale=scale)

"""Boxes and regions of interest."""

import itertools
import math

import torch

from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol


@operator("NonMaxSuppression", since=10)
def non_max_suppression(
    node: OpNode,
    boxes: Symbol,
    scores: Symbol,
    most: Symbol | None = None,
    overlap: Symbol | None = None,
    least: Symbol | None = None,
) -> str:
    limits = {"most": most, "overlap": overlap, "least": least}
    given = {name: value.item() for name, value in limits.items() if value}
    return node.call(select_boxes, boxes, scores, bool(node["center_point_box"]), **given)


def select_boxes(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    centered: bool,
    most: int = 0,
    overlap: float = 0.0,
    least: float | None = None,
) -> torch.Tensor:
    """Rows of (batch, class, box): the best boxes that do not overlap a better one too much."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if centered:
        first, second = first - second / 2, first + second / 2
    low, high = torch.minimum(first, second), torch.maximum(first, second)
    areas = (high - low).prod(-1)
    ranked, orders = scores.sort(dim=-1, descending=True, stable=True)
    counts = (torch.ones_like(ranked) if least is None else ranked > least).long().sum(-1).tolist()
    rows = []
    for batch, label in itertools.product(*map(range, scores.shape[:2])):
        left, kept = counts[batch][label], 0
        order = orders[batch, label, :left] if left else orders
        while left and kept < most:
            best, order = int(order[0]), order[1:]
            rows.append([batch, label, best])
            start = torch.maximum(low[batch, order], low[batch, best])
            end = torch.minimum(high[batch, order], high[batch, best])
            shared = (end - start).clamp(min=0).prod(-1)
            order = order[~(shared / (areas[batch, order] + areas[batch, best] - shared) > overlap)]
            left, kept = len(order), kept + 1
    return torch.tensor(rows, dtype=torch.int64, device=boxes.device).reshape(-1, 3)


@operator("RoiAlign", since=10)
def roi_align(node: OpNode, x: Symbol, rois: Symbol, batches: Symbol) -> str:
    if node["mode"] not in ("avg", "max"):
        node.refuse(f"with mode {node['mode']!r}")
    return node.call(
        align_regions,
        x,
        rois,
        batches,
        size=(node["output_height"], node["output_width"]),
        scale=node["spatial_scale"],
        samples=node["sampling_ratio"],
        half_pixel=node.get("coordinate_transformation_mode") == "half_pixel",
        mode=node["mode"],
    )


def align_regions(
    x: torch.Tensor,
    rois: torch.Tensor,
    batches: torch.Tensor,
    size: tuple[int, int],
    scale: float,
    samples: int,
    half_pixel: bool,
    mode: str,
) -> torch.Tensor:
    """Pool bilinear samples in the bins of each region. "max" takes the largest weighted pixel."""
    corners = rois * scale - 0.5 * half_pixel
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    if not half_pixel:
        extents = extents.clamp(min=1)
    pooled = [x.new_zeros(0, x.shape[1], *size)]
    for batch, (left, top), (width, height) in zip(batches.tolist(), starts, extents, strict=True):
        rows, row_weights = bin_taps(top, height, size[0], samples, x.shape[2])
        columns, column_weights = bin_taps(left, width, size[1], samples, x.shape[3])
        seen = x[batch][:, rows[..., None, None], columns]
        terms = seen * (row_weights[..., None, None] * column_weights)
        # Each sample is made of four terms.
        pooled.append((terms.mean((2, 4)) * 4 if mode == "avg" else terms.amax((2, 4)))[None])
    return torch.cat(pooled)


def bin_taps(
    start: torch.Tensor, extent: torch.Tensor, bins: int, samples: int, length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Along one axis, the pixels on both sides of each bin's samples, and their weights."""
    width = extent / bins
    count = samples or math.ceil(width.detach())
    within = (torch.arange(max(count, 1), device=start.device) + 0.5) * width / max(count, 1)
    points = start + torch.arange(bins, device=start.device)[:, None] * width + within
    counts = (points >= -1) & (points <= length) & (count > 0)
    points = points.clamp(0, length - 1)
    below = points.long()
    pixels = torch.cat([below, (below + 1).clamp(max=length - 1)], 1)
    weights = torch.cat([(1 - points.frac()) * counts, points.frac() * counts], 1)
    return pixels, weights.to(start.dtype)


@operator("MaxRoiPool")
def max_roi_pool(node: OpNode, x: Symbol, rois: Symbol) -> str:
    return node.call(pool_regions, x, rois, node["pooled_shape"], node["spatial_scale"])


def pool_regions(
    x: torch.Tensor, rois: torch.Tensor, size: list[int], scale: float
) -> torch.Tensor:
    """The maximum in each bin of each region, which is a row (batch, x1, y1, x2, y2)."""
    scaled = rois[:, 1:].float() * scale
    corners = (scaled + 0.5 * scaled.sign()).long().tolist()
    maxima = [x.new_zeros(0)]
    for batch, (left, top, right, bottom) in zip(rois[:, 0].long().tolist(), corners, strict=True):
        bins = bin_slices(top, bottom, size[0]), bin_slices(left, right, size[1])
        for rows, columns in itertools.product(*bins):
            seen = x[batch, :, rows, columns]
            maxima.append(seen.amax((1, 2)) if seen.numel() else x.new_zeros(x.shape[1]))
    return torch.cat(maxima).view(len(rois), *size, x.shape[1]).movedim(3, 1)


def bin_slices(first: int, last: int, bins: int) -> list[slice]:
    """Divide the pixels from `first` to `last` into bins, which overlap where they split one."""
    width = torch.tensor(max(last - first + 1, 1), dtype=torch.float32, device="cpu") / bins
    edges = (torch.arange(bins + 1, device="cpu") * width).tolist()
    return [
        slice(max(first + math.floor(start), 0), max(first + math.ceil(end), 0))
        for start, end in itertools.pairwise(edges)
    ]

"""Convolutions."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.pooling import pool_windows
from tensorscope.onnx.ops.sliding import (
    Window,
    compact,
    halves,
    last_axis_first,
    non_default,
    read_window,
)


@operator("Conv")
def conv(node: OpNode, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Code:
    return convolve(node, read_window(node, x, weight), x, weight, bias)


def convolve(
    node: OpNode,
    window: Window,
    x: Symbol | Code,
    weight: Symbol | Code,
    bias: Symbol | Code | None,
) -> Code:
    """A call of `F.conv2d` or its kin."""
    padded, options = x if window.padding else window.pad(node, x), _options(node, window)
    return node.call(f"F.conv{window.rank}d", padded, weight, *filter(None, [bias]), **options)


@operator("ConvTranspose")
def conv_transpose(node: OpNode, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Code:
    window, mode = read_window(node, x, weight), node["auto_pad"]
    extra = non_default(output_padding=(compact(node.get("output_padding") or [0]), 0))
    function, sizes = f"F.conv_transpose{window.rank}d", node.get("output_shape")
    if sizes:
        full = node.call(function, x, weight, **_options(node, replace(window, pads=mode)), **extra)
        y = node.call(crop_to, full, sizes[-window.rank :], upper=mode == "SAME_UPPER")
        return Code(f"{y} + {node.call(f'{bias}.reshape', -1, *[1] * window.rank)}") if bias else y
    if mode.startswith("SAME"):
        window = replace(window, pads=_same_crop(node, window, mode))
    y = node.call(function, x, weight, *filter(None, [bias]), **_options(node, window), **extra)
    if window.padding:
        return y
    return node.call("F.pad", y, last_axis_first([-int(pad) for pad in window.pads]))


def _same_crop(node: OpNode, window: Window, mode: str) -> list[int]:
    """What to crop for one stride of outputs to each input. Too short an output stays short."""
    if isinstance(window.kernel, Code):
        node.refuse(f"with {mode} and a kernel of unknown size")
    extras = node.get("output_padding") or [0] * window.rank
    axes = zip(window.kernel, window.dilations, extras, window.strides, strict=True)
    totals = [(taps - 1) * dilation + 1 + extra - stride for taps, dilation, extra, stride in axes]
    return halves(totals, mode)


def crop_to(x: torch.Tensor, sizes: list[int], upper: bool) -> torch.Tensor:
    """Crop evenly, and an odd element at the end if `upper`. Pad the end of a short axis."""
    surplus = [have - want for have, want in zip(x.shape[2:], sizes, strict=True)]
    starts = [-((max(total, 0) + (not upper)) // 2) for total in surplus]
    ends = [-total - start for total, start in zip(surplus, starts, strict=True)]
    return F.pad(x, last_axis_first(starts + ends))


def _options(node: OpNode, window: Window) -> dict[str, object]:
    if window.rank > 3:
        node.refuse(f"over {window.rank} axes")
    return non_default(
        stride=(compact(window.strides), 1),
        padding=(compact(window.padding or [0]), 0),
        dilation=(compact(window.dilations), 1),
        groups=(node.get("group", 1), 1),
    )


@operator("DeformConv", since=19)
def deform_conv(
    node: OpNode,
    x: Symbol,
    weight: Symbol,
    offset: Symbol,
    bias: Symbol | None = None,
    mask: Symbol | None = None,
) -> Code:
    window = read_window(node, x, weight)
    if window.rank not in (2, 3):
        node.refuse(f"over {window.rank} axes")
    geometry = window.strides, window.dilations, window.pads, node["group"]
    return node.call(convolve_deformed, x, weight, offset, bias, mask, *geometry)


def convolve_deformed(
    x: torch.Tensor,
    weight: torch.Tensor,
    offset: torch.Tensor,
    bias: torch.Tensor | None,
    mask: torch.Tensor | None,
    strides: list[int],
    dilations: list[int],
    pads: list[int],
    groups: int,
) -> torch.Tensor:
    """A convolution whose taps are each moved by an offset and scaled by a mask."""
    batch, rank, kernel, outputs = len(x), len(strides), weight.shape[2:], offset.shape[2:]
    # Each group of channels that shares its offsets becomes an item of the batch.
    offset = offset.reshape(-1, math.prod(kernel), rank, math.prod(outputs))
    taps, places = (
        torch.cartesian_prod(*[torch.arange(size, device=x.device) for size in sizes])
        for sizes in (kernel, outputs)
    )
    grid = []
    for axis in reversed(range(rank)):
        start = taps[:, axis, None] * dilations[axis] + places[:, axis] * strides[axis] - pads[axis]
        grid.append((2 * (start + offset[:, :, axis].double()) + 1) / x.shape[2 + axis] - 1)
    points = torch.stack(grid, -1)
    images = x.double().reshape(len(offset), -1, *x.shape[2:])
    seen = F.grid_sample(images, points if rank == 2 else points[:, None], align_corners=False)
    seen = seen.to(x.dtype).flatten(2)
    if mask is not None:
        seen = seen * mask.reshape(len(offset), 1, -1)
    columns = seen.reshape(batch, -1, len(places))
    y = F.conv1d(columns, weight.reshape(len(weight), -1, 1), bias, groups=groups)
    return y.reshape(batch, -1, *outputs)


@operator("Col2Im", since=18)
def col2im(node: OpNode, x: Symbol, image: Symbol, block: Symbol) -> Code:
    told = node.get("strides") or node.get("dilations") or node.get("pads", [])[::2]
    rank = len(told) or image.size(0) or block.size(0)
    if not rank:
        node.refuse("with an image of unknown rank")
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    window = Window(block.tolist(), strides, dilations, node.get("pads") or [0] * 2 * rank)
    if rank == 2 and window.padding and x.dtype and x.dtype.is_floating_point:
        return node.call("F.fold", x, image.tolist(), block.tolist(), **_options(node, window))
    return node.call(fold_columns, x, image.tolist(), **vars(window))


def fold_columns(x: torch.Tensor, image: list[int], **window: Any) -> torch.Tensor:
    """`F.fold` for any number of axes and any padding."""
    size = math.prod(image)
    pixels = torch.arange(size, device=x.device).view(1, 1, *image)
    places = pool_windows(pixels, size, **window).movedim(-1, 0).flatten()
    columns = x.reshape(len(x), -1, len(places))
    # What falls on the padding is summed in one more pixel, which is dropped.
    sums = x.new_zeros(*columns.shape[:2], size + 1).index_add(2, places, columns)
    return sums[..., :size].reshape(len(x), -1, *image)

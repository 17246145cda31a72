"""Pools and their inverse."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.sliding import (
    Window,
    compact,
    last_axis_first,
    non_default,
    read_window,
    same_pads,
)


@operator("MaxPool")
def max_pool(node: OpNode, x: Symbol) -> str | tuple[Symbol, ...]:
    window = read_window(node, x)
    if node.outputs > 1:
        column_major = bool(node["storage_order"])
        call = node.call(max_pool_with_indices, x, column_major, **_geometry(node, window))
        return node.unpack(call, 2)
    if window.rank <= 3 and x.dtype not in (torch.int8, torch.uint8):
        dilation = non_default(dilation=(compact(window.dilations), 1))
        if _torch_pads(node, window):
            return _pool(node, "max", x, window, window.padding, **dilation)
        if not node.get("ceil_mode"):
            return _pool(
                node, "max", window.pad(node, x, value=-math.inf), window, None, **dilation
            )
    return f"{node.call(pool_windows, x, None, **_geometry(node, window))}.amax(-1)"


@operator("AveragePool")
def average_pool(node: OpNode, x: Symbol) -> str:
    window, counts_pads = read_window(node, x), bool(node.get("count_include_pad"))
    is_padded = window.padding != [0] * window.rank
    if window.rank <= 3 and set(window.dilations) == {1}:
        # avg_pool3d refuses an input that is smaller than the kernel before it is padded.
        if _torch_pads(node, window) and not (window.rank == 3 and is_padded):
            counting = non_default(count_include_pad=(counts_pads or not is_padded, True))
            return _pool(node, "avg", x, window, window.padding, **counting)
        if counts_pads and not node.get("ceil_mode"):
            return _pool(node, "avg", window.pad(node, x), window, None)
    if counts_pads and node.get("ceil_mode") and set(window.dilations) != {1}:
        # The standard's tests count what hangs over the padding here, and onnxruntime does not.
        node.refuse("with dilations, ceil_mode and count_include_pad together")
    return node.call(average_windows, x, counts_pads, **_geometry(node, window))


@operator("LpPool")
def lp_pool(node: OpNode, x: Symbol) -> str:
    windows = node.call(pool_windows, x, 0, **_geometry(node, read_window(node, x)))
    return node.call("torch.linalg.vector_norm", windows, node["p"], dim=-1)


@operator("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(node: OpNode, x: Symbol) -> str:
    axes = Code(f"tuple(range(2, {x}.ndim))") if x.rank is None else tuple(range(2, x.rank))
    if not axes:
        node.refuse("without a spatial axis")
    if node.op_type == "GlobalLpPool":
        return node.call("torch.linalg.vector_norm", x, node["p"], axes, keepdim=True)
    method = "amax" if node.op_type == "GlobalMaxPool" else "mean"
    return node.call(f"{x}.{method}", axes, keepdim=True)


@operator("MaxUnpool", since=9)
def max_unpool(node: OpNode, x: Symbol, indices: Symbol, shape: Symbol | None = None) -> str:
    if shape:
        return node.call(unpool, x, indices, shape.tolist())
    window, sizes = read_window(node, x), [Code(f"*{x}.shape[:2]")]
    for axis, (taps, stride) in enumerate(zip(node["kernel_shape"], window.strides, strict=True)):
        more = taps - stride - sum(node.get("pads", [])[axis :: window.rank])
        sizes.append(Code(f"{x}.shape[{2 + axis}] * {stride:d}" + f" + {more:d}" * bool(more)))
    return node.call(unpool, x, indices, sizes)


def _torch_pads(node: OpNode, window: Window) -> bool:
    """torch pads a pool evenly, and by at most half of the kernel."""
    pairs = zip(window.padding or (), node["kernel_shape"], strict=False)
    return bool(window.padding) and all(0 <= pad <= taps // 2 for pad, taps in pairs)


def _pool(
    node: OpNode,
    kind: str,
    x: Symbol | Code,
    window: Window,
    padding: list[int] | None,
    **more: object,
) -> Code:
    kernel = compact(node["kernel_shape"])
    options = non_default(
        stride=(compact(window.strides), kernel),
        padding=(compact(padding or [0]), 0),
        ceil_mode=(bool(node.get("ceil_mode")), False),
    )
    return node.call(f"F.{kind}_pool{window.rank}d", x, kernel, **options, **more)


def _geometry(node: OpNode, window: Window) -> dict[str, object]:
    return vars(window) | non_default(ceil_mode=(bool(node.get("ceil_mode")), False))


def pool_windows(
    x: torch.Tensor,
    fill: float | None,
    kernel: list[int],
    strides: list[int],
    dilations: list[int],
    pads: list[int] | str,
    ceil_mode: bool = False,
    overhang: float | None = None,
) -> torch.Tensor:
    """What each window of a pool sees, along a new last axis.

    Padding holds `fill`, or the lowest value for None. So does what `ceil_mode` adds beyond the
    padding, unless `overhang` is given.
    """
    rank, sizes = len(kernel), x.shape[2:]
    if fill is None:
        fill = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    if isinstance(pads, str):
        pads = same_pads(sizes, kernel, strides, dilations, pads)
    x = F.pad(x, last_axis_first(pads), value=fill)
    for axis, (taps, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        span, length = (taps - 1) * dilation + 1, x.shape[2 + axis]
        if ceil_mode:
            last = math.ceil((length - span) / stride) * stride
            if last >= pads[axis] + sizes[axis]:  # no window starts in the padding at the end
                last -= stride
            extra = [0, 0] * (rank - 1) + [0, last + span - length]
            x = F.pad(x, extra, value=fill if overhang is None else overhang)
        x = x.unfold(2 + axis, span, stride)[..., ::dilation]
    return x.flatten(-rank)


def average_windows(x: torch.Tensor, count_pads: bool, **window: Any) -> torch.Tensor:
    """Average pooling with any padding and dilation."""
    counted = pool_windows(torch.ones_like(x[:1, :1]), int(count_pads), overhang=0, **window)
    return pool_windows(x, 0, **window).sum(-1) / counted.sum(-1).clamp(min=1)


def max_pool_with_indices(
    x: torch.Tensor, column_major: bool, **window: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """The maxima, and where the first of each is in the whole of `x`, flattened."""
    places = torch.arange(x.numel(), device=x.device)
    if column_major:
        places = places.view(*x.shape[:2], *x.shape[:1:-1]).permute(0, 1, *range(x.ndim - 1, 1, -1))
    places = pool_windows(places.reshape(x.shape), -1, **window)
    seen = pool_windows(x, None, **window)
    is_best = ((seen == seen.amax(-1, keepdim=True)) | seen.isnan()) & (places >= 0)
    first = is_best.byte().argmax(-1, keepdim=True)
    return seen.gather(-1, first).squeeze(-1), places.gather(-1, first).squeeze(-1)


def unpool(x: torch.Tensor, indices: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Put maxima back among zeros, at their indices into the whole of the result."""
    return x.new_zeros(math.prod(shape)).scatter(0, indices.flatten(), x.flatten()).view(shape)

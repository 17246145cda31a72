"""Pad, in each of its modes."""

import math

import numpy as np
import torch

from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol

_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@operator("Pad", until=10)
def pad_by_attributes(node: OpNode, x: Symbol) -> str:
    mode, pads, fill = node.choose("mode", _MODES), node["pads"], node["value"]
    plain = _plain(node, x, pads, list(range(len(pads) // 2)), fill)
    return plain or node.call(pad_axes, x, pads, mode, node.call(f"{x}.new_tensor", fill))


@operator("Pad", since=11)
def pad(
    node: OpNode, x: Symbol, pads: Symbol, value: Symbol | None = None, axes: Symbol | None = None
) -> str:
    mode = node.choose("mode", _MODES)
    fill = 0 if value is None else value.const
    if pads.const is not None and fill is not None and np.size(fill) == 1:
        dims = axes.const if axes else list(range(len(pads.const) // 2))
        if plain := _plain(node, x, pads.const, dims, np.asarray(fill).item()):
            return plain
    options = {"value": value, "dims": axes and axes.tolist()}
    return node.call(pad_axes, x, pads.tolist(), mode, **{k: v for k, v in options.items() if v})


def _plain(
    node: OpNode, x: Symbol, pads: list[int], dims: list[int] | None, fill: float
) -> str | None:
    """A call of `F.pad`, where that does the same."""
    mode = _MODES[node["mode"]]
    rank = x.rank
    if rank is None or dims is None or len(pads) != 2 * len(dims):
        return None
    pairs = {dim + rank * (dim < 0): pads[index :: len(dims)] for index, dim in enumerate(dims)}
    first = min((dim for dim, pair in pairs.items() if any(pair)), default=rank)
    if first < 0 or max(pairs, default=0) >= max(rank, 1) or min(pads, default=0) < 0:
        return None
    if mode != "constant":
        is_float = x.dtype in (torch.float32, torch.float64)
        if not is_float or mode == "circular" or not 2 <= rank <= 5 or first < min(rank - 1, 2):
            return None
        first = min(rank - 1, 2)
    elif 1 < abs(fill) / 2**53 < math.inf or (x.is_floating and x.dtype and x.dtype.itemsize == 1):
        return None  # F.pad takes its value as a double
    sizes = tuple(size for dim in range(first, rank)[::-1] for size in pairs.get(dim, (0, 0)))
    options = {"mode": mode} if mode != "constant" else {"value": fill} if fill else {}
    return node.call("F.pad", x, sizes, **options)


def pad_axes(
    x: torch.Tensor,
    pads: list[int],
    mode: str,
    value: torch.Tensor | None = None,
    dims: list[int] | None = None,
) -> torch.Tensor:
    """`F.pad` on any axes. `pads` has all the beginnings and then all the ends."""
    dims = list(range(x.ndim)) if dims is None else dims
    for dim, before, after in zip(dims, pads[: len(dims)], pads[len(dims) :], strict=True):
        if not before and not after:
            continue
        x = x.movedim(dim, 0)
        places = torch.arange(len(x) + before + after, device=x.device)
        if mode == "constant":
            places = places - before
            places = torch.where((places < 0) | (places >= len(x)), len(x), places)
            fill = x.new_zeros(()) if value is None else value.reshape(())
            x = torch.cat([x, fill.expand(1, *x.shape[1:])])
        else:
            x = x[max(-before, 0) : len(x) + min(after, 0)]  # a negative pad crops first
            places, last = places - max(before, 0), len(x) - 1
            if mode == "circular":
                places = places % len(x)
            elif mode == "reflect" and last:
                places = last - (places % (2 * last) - last).abs()
            else:
                places = places.clamp(0, last)
        x = x[places].movedim(0, dim)
    return x

"""Operators that measure, rearrange, join and split axes."""

import math

import numpy as np
import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal


@operator("Shape")
def shape_(node: OpNode, x: Symbol) -> str:
    start, end = node.get("start") or None, node.get("end")
    part = "" if start is None and end is None else f"[{span(start, end)}]"
    return f"torch.tensor({x}.shape{part}, dtype=torch.int64, device={x}.device)"


@operator("Size")
def size_(node: OpNode, x: Symbol) -> str:
    return f"torch.tensor({x}.numel(), device={x}.device)"


def span(start: object, end: object, step: object = None) -> Code:
    """The text of a slice, such as `1:` or `::2`."""
    parts = (start, end) if step is None else (start, end, step)
    return Code(":".join("" if part is None else literal(part) for part in parts))


@operator("Reshape")
def reshape(node: OpNode, x: Symbol, shape: Symbol) -> str:
    keeps = not node.get("allowzero", 0)
    if shape.const is None:
        if keeps:
            return node.call(reshape_keeping, x, shape.tolist())
        return f"{x}.reshape({shape.tolist()})"
    sizes = [
        Code(f"{x}.shape[{axis}]") if keeps and size == 0 else size
        for axis, size in enumerate(shape.const)
    ]
    return node.call(f"{x}.reshape", *sizes or [()])


def reshape_keeping(x: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Reshape, where a size of 0 keeps that axis as it is."""
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


@operator("Flatten")
def flatten(node: OpNode, x: Symbol) -> str:
    axis = node["axis"]
    if axis == 1 and (x.rank or 0) > 1:
        return f"{x}.flatten(1)"
    rows, columns = span(None, axis), span(axis, None)
    return f"{x}.reshape({x}.shape[{rows}].numel(), {x}.shape[{columns}].numel())"


@operator("Transpose")
def transpose(node: OpNode, x: Symbol) -> str:
    order = node.get("perm")
    if order is None:
        if x.rank is None:
            return f"{x}.permute(list(range({x}.ndim))[::-1])"
        order = list(range(x.rank))[::-1]
    moved = [axis for axis, source in enumerate(order) if axis != source]
    if len(moved) == 2 and sorted(order) == list(range(len(order))):
        return node.call(f"{x}.transpose", *moved)
    return node.call(f"{x}.permute", *order or [()])


@operator("Squeeze")
def squeeze(node: OpNode, x: Symbol, axes: Symbol | None = None) -> str:
    dims = axes.const if axes else node.get("axes", [])
    if axes and dims is None:
        return node.call(squeeze_axes, x, axes.tolist())
    distinct = {dim + x.rank if x.rank and dim < 0 else dim: dim for dim in np.ravel(dims)}
    return node.call(f"{x}.squeeze", *distinct.values())


def squeeze_axes(x: torch.Tensor, dims: list[int]) -> torch.Tensor:
    """Drop these axes of size 1, or all such axes if none is given."""
    return x.squeeze([*{dim + x.ndim * (dim < 0) for dim in dims}]) if dims else x.squeeze()


@operator("Unsqueeze")
def unsqueeze(node: OpNode, x: Symbol, axes: Symbol | None = None) -> str | Symbol:
    if axes and axes.const is None:
        if axes.shape in ((), (1,)):
            return f"{x}.unsqueeze({axes.item()})"
        return node.call(unsqueeze_axes, x, axes.tolist())
    dims = np.ravel(axes.const if axes else node["axes"]).tolist()
    if not dims:
        return x
    if min(dims) < 0 <= max(dims):
        return node.call(unsqueeze_axes, x, dims)
    return f"{x}" + "".join(f".unsqueeze({literal(dim)})" for dim in sorted(dims, key=abs))


def unsqueeze_axes(x: torch.Tensor, dims: list[int]) -> torch.Tensor:
    """Insert axes of size 1. `dims` are their places in the result."""
    rank = x.ndim + len(dims)
    for dim in sorted(dim + rank if dim < 0 else dim for dim in dims):
        x = x.unsqueeze(dim)
    return x


@operator("Expand")
def expand(node: OpNode, x: Symbol, shape: Symbol) -> str:
    if x.rank == 0:
        return f"{x}.expand({shape.tolist()})"
    if shape.const is None or x.rank is None:
        return node.call(expand_to, x, shape.tolist())
    sizes = [1] * (x.rank - len(shape.const)) + shape.const
    new, old = sizes[: -x.rank], sizes[-x.rank :]
    return node.call(f"{x}.expand", *new, *(-1 if size == 1 else size for size in old))


def expand_to(x: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Broadcast against `shape`, where a size of 1 keeps that axis as it is."""
    sizes = [1] * (x.ndim - len(shape)) + list(shape)
    new = len(sizes) - x.ndim
    return x.expand(sizes[:new] + [-1 if size == 1 else size for size in sizes[new:]])


@operator("Tile")
def tile(node: OpNode, x: Symbol, repeats: Symbol) -> str:
    return f"{x}.repeat({repeats.tolist()})"


@operator("Concat")
def concat(node: OpNode, first: Symbol, *others: Symbol) -> str | Symbol:
    return node.call("torch.cat", [first, *others], dim=node["axis"]) if others else first


@operator("Split")
def split(node: OpNode, x: Symbol, sizes: Symbol | None = None) -> tuple[Symbol, ...]:
    axis, count = node["axis"], node.outputs
    given = sizes.tolist() if sizes and sizes.shape != (0,) else node.get("split")
    if node.get("num_outputs", count) != count:
        node.refuse(f"with num_outputs {node['num_outputs']!r} and {count} outputs")
    if given:
        return node.unpack(node.call(f"{x}.split", given, dim=axis), count)
    length = x.size(axis)
    if node.opset < 18 or (length and length % count == 0):
        return node.unpack(node.call(f"{x}.chunk", count, dim=axis), count)
    return node.unpack(node.call(split_evenly, x, count, dim=axis), count)


def split_evenly(x: torch.Tensor, count: int, dim: int) -> tuple[torch.Tensor, ...]:
    """Like `chunk`, but there are always `count` parts, even if the last is empty."""
    size = math.ceil(x.shape[dim] / count)
    return x.tensor_split([size * part for part in range(1, count)], dim)


@operator("DepthToSpace", "SpaceToDepth")
def move_blocks(node: OpNode, x: Symbol) -> str:
    size, outwards = node["blocksize"], node.op_type == "DepthToSpace"
    if node.get("mode") and node.choose("mode", {"DCR": False, "CRD": True}):
        return node.call("F.pixel_shuffle" if outwards else "F.pixel_unshuffle", x, size)
    return node.call(depth_to_space if outwards else space_to_depth, x, size)


def depth_to_space(x: torch.Tensor, size: int) -> torch.Tensor:
    """`F.pixel_shuffle` for channels that are ordered by their place in a block first."""
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, size, size, channels // (size * size), height, width)
    return blocks.permute(0, 3, 4, 1, 5, 2).flatten(4).flatten(2, 3)


def space_to_depth(x: torch.Tensor, size: int) -> torch.Tensor:
    """`F.pixel_unshuffle`, with the channels ordered by their place in a block first."""
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, channels, height // size, size, width // size, size)
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)

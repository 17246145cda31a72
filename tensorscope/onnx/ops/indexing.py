"""Operators that read or write the elements that a tensor of indices names."""

import math

import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.slicing import subscript
from tensorscope.onnx.ops.unsigned import WIDE_UNSIGNED, in_int64

_REDUCTIONS = {
    "none": None,
    "add": "sum",
    "mul": "prod",
    "max": "amax",
    "min": "amin",
    "mean": "mean",
}


@operator("GatherElements")
@in_int64()
def gather_elements(node: OpNode, x: Symbol, indices: Symbol) -> str:
    axis = node["axis"]
    return node.call(f"{x}.gather", axis, node.call(from_start, indices, x, axis))


def from_start(indices: torch.Tensor, x: torch.Tensor, dim: int) -> torch.Tensor:
    """Indices along an axis of `x`, with those that count from its end made positive."""
    return torch.where(indices < 0, indices + x.shape[dim], indices).long()


@operator("GatherND")
def gather_nd(node: OpNode, x: Symbol, indices: Symbol) -> str:
    if batch_dims := node.get("batch_dims"):
        return node.call(gather_in_batches, x, indices, batch_dims)
    return f"{x}[{indices}.unbind(-1)]"


def gather_in_batches(x: torch.Tensor, indices: torch.Tensor, batch_dims: int) -> torch.Tensor:
    """Look up coordinates, each within its own place on the first `batch_dims` axes."""
    places = [
        torch.arange(size, device=x.device).view(size, *[1] * (indices.ndim - 2 - dim))
        for dim, size in enumerate(indices.shape[:batch_dims])
    ]
    return x[(*places, *indices.unbind(-1))]


@operator("Scatter", "ScatterElements")
def scatter_elements(node: OpNode, x: Symbol, indices: Symbol, updates: Symbol) -> str:
    axis, reduction = node["axis"], _reduction(node, x)
    places = node.call(from_start, indices, x, axis)
    if reduction is None and x.dtype not in WIDE_UNSIGNED:
        return node.call(f"{x}.scatter", axis, places, updates)
    return node.call(scatter_combining, x, axis, places, updates, reduction)


@operator("ScatterND")
def scatter_nd(node: OpNode, x: Symbol, indices: Symbol, updates: Symbol) -> str:
    reduction = _reduction(node, x)
    if reduction in (None, "sum") and indices.size(-1) and x.dtype not in WIDE_UNSIGNED:
        options = {"accumulate": True} if reduction else {}
        return node.call(f"{x}.index_put", Code(f"{indices}.unbind(-1)"), updates, **options)
    return node.call(scatter_slices, x, indices, updates, reduction)


def _reduction(node: OpNode, x: Symbol) -> str | None:
    reduction = node.choose("reduction", _REDUCTIONS) if node.get("reduction") else None
    if x.dtype == torch.uint64 and reduction in ("amax", "amin", "mean"):
        node.refuse(f"with reduction {node['reduction']!r} on uint64")
    return reduction


def scatter_combining(
    x: torch.Tensor, dim: int, indices: torch.Tensor, updates: torch.Tensor, reduction: str | None
) -> torch.Tensor:
    """`scatter_reduce`, or `scatter` with no reduction, in a dtype wide enough for a mean."""
    is_integer = not x.is_floating_point() and not x.is_complex()
    wide = torch.int64 if is_integer else torch.promote_types(x.dtype, torch.float32)
    if reduction is None:
        return x.to(wide).scatter(dim, indices, updates.to(wide)).to(x.dtype)
    return x.to(wide).scatter_reduce(dim, indices, updates.to(wide), reduction).to(x.dtype)


def scatter_slices(
    x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, reduction: str | None
) -> torch.Tensor:
    """Combine `updates` into the slices of `x` whose coordinates are in `indices`."""
    outer, inner = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    rows = torch.arange(math.prod(outer), device=x.device).view(outer)[indices.unbind(-1)]
    rows = rows.expand(indices.shape[:-1]).reshape(-1, 1).expand(-1, math.prod(inner))
    table = x.reshape(math.prod(outer), math.prod(inner))
    return scatter_combining(table, 0, rows, updates.reshape(rows.shape), reduction).view(x.shape)


@operator("TensorScatter")
def tensor_scatter(
    node: OpNode, cache: Symbol, update: Symbol, starts: Symbol | None = None
) -> str:
    wraps = node.choose("mode", {"linear": False, "circular": True})
    return node.call(scatter_into_cache, cache, update, starts, node["axis"], wraps=wraps)


def scatter_into_cache(
    cache: torch.Tensor, update: torch.Tensor, starts: torch.Tensor | None, dim: int, wraps: bool
) -> torch.Tensor:
    """A copy of `cache` with `update` written along `dim`, from each sample's own start."""
    samples = torch.arange(cache.shape[0], device=cache.device)[:, None]
    places = torch.arange(update.shape[dim], device=cache.device)
    if starts is not None:
        places = places + starts[:, None]
    if wraps:
        places = places % cache.shape[dim]
    dtype = cache.dtype
    if not cache.is_floating_point() and not cache.is_complex():
        cache, update = cache.long(), update.long()  # torch cannot index_put a uint32
    written = cache.movedim(dim, 1).index_put((samples, places), update.movedim(dim, 1))
    return written.movedim(1, dim).to(dtype)


@operator("Compress")
def compress(node: OpNode, x: Symbol, condition: Symbol) -> str | None:
    kept = f"{condition}.nonzero()[:, 0]"  # the condition may be shorter than the axis
    if node.get("axis") is None:
        return f"{x}.flatten()[{kept}]"
    return subscript(x, {node.axis(x): kept})


@operator("NonZero")
def non_zero(node: OpNode, x: Symbol) -> str:
    return f"{x}.bool().nonzero().T" if x.dtype in WIDE_UNSIGNED else f"{x}.nonzero().T"


@operator("ReverseSequence")
def reverse_sequence(node: OpNode, x: Symbol, lengths: Symbol) -> str:
    return node.call(reverse_each, x, lengths, node["batch_axis"], node["time_axis"])


def reverse_each(
    x: torch.Tensor, lengths: torch.Tensor, batch_dim: int, time_dim: int
) -> torch.Tensor:
    """Reverse the first `lengths[i]` steps of each sample, and keep the rest."""
    samples = torch.arange(x.shape[batch_dim], device=x.device)[:, None]
    steps = torch.arange(x.shape[time_dim], device=x.device)
    sources = torch.where(steps < lengths[:, None], lengths[:, None] - 1 - steps, steps)
    dims = (batch_dim, time_dim)
    return x.movedim(dims, (0, 1))[samples, sources].movedim((0, 1), dims)

"""Operators that reduce or accumulate along axes."""

import math

import numpy as np
import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.unsigned import in_int64

_STEPS = {  # what comes before the reduction, the method that reduces, and what comes after
    "ReduceSum": ("", "sum", ""),
    "ReduceMean": ("", "mean", ""),
    "ReduceProd": ("", "prod", ""),
    "ReduceMax": ("", "amax", ""),
    "ReduceMin": ("", "amin", ""),
    "ReduceL1": (".abs()", "sum", ""),
    "ReduceL2": (".abs()", "norm", ""),
    "ReduceSumSquare": (".square()", "sum", ""),
    "ReduceLogSum": ("", "sum", ".log()"),
    "ReduceLogSumExp": ("", "logsumexp", ""),
}


@operator("ReduceMax", "ReduceMin")
@in_int64(ordered=True)
def reduce_by_order(node: OpNode, x: Symbol, axes: Symbol | None = None) -> str:
    return _reduce(node, x, axes, f"{x}", "")


@operator("ReduceSum", "ReduceProd", "ReduceSumSquare", "ReduceL1")
@in_int64()
def reduce_exactly(node: OpNode, x: Symbol, axes: Symbol | None = None) -> str:
    keeps_dtype = x.is_floating or x.dtype == torch.int64
    return _reduce(node, x, axes, f"{x}", "" if keeps_dtype else f".to({x}.dtype)")


@operator("ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
def reduce_in_floats(node: OpNode, x: Symbol, axes: Symbol | None = None) -> str:
    if x.dtype == torch.float16 and "Log" in node.op_type:  # the sum overflows before its log does
        return _reduce(node, x, axes, f"{x}.float()", ".half()")
    if x.is_floating:
        return _reduce(node, x, axes, f"{x}", "")
    return _reduce(node, x, axes, f"{x}.double()", f".to({x}.dtype)")


def _reduce(node: OpNode, x: Symbol, axes: Symbol | None, operand: str, ending: str) -> str:
    before, _, after = _STEPS[node.op_type]
    dims = node.get("axes", []) if axes is None else [] if axes.size(0) == 0 else axes.const
    may_skip = node.get("noop_with_empty_axes")
    unreduced = f"{operand}{before}{after}{ending}"
    if may_skip and dims == []:
        return unreduced
    over = axes.tolist() if axes and dims is None else np.ravel(dims).tolist()
    reduced = f"{_reduction(node, x, operand, over)}{after}{ending}"
    if may_skip and axes and dims is None and axes.size(0) is None:
        return f"{reduced} if {axes.tolist()} else {unreduced}"
    return reduced


def _reduction(node: OpNode, x: Symbol, operand: str, dims: list[int] | Code) -> str:
    """For ONNX as for most of torch, no `dims` means all of them."""
    before, method, _ = _STEPS[node.op_type]
    keep = {"keepdim": True} if node["keepdims"] else {}
    known = [] if isinstance(dims, Code) else dims
    over = known[0] if len(known) == 1 else dims
    if method == "norm":
        return node.call(
            "torch.linalg.vector_norm", Code(operand), dim=over if dims else None, **keep
        )
    if method == "prod" and len(known) != 1:
        return node.call(product, Code(operand), dims, **keep)
    if method == "logsumexp" and not known:
        over = Code(
            f"{dims} or list(range({x}.ndim)) or 0" if dims else f"list(range({x}.ndim)) or 0"
        )
    sizes = [x.size(dim) for dim in known] or x.shape
    if method in ("amax", "amin") and (sizes is None or not all(sizes)):
        return node.call(extreme, Code(operand), dims, largest=method == "amax", **keep)
    if method in ("amax", "amin") and over == []:  # torch's exporter must be told the axes
        over = list(range(x.rank or 0))
    return node.call(
        f"{operand}{before}.{method}", *([] if over == [] and not keep else [over]), **keep
    )


def product(x: torch.Tensor, dims: list[int], keepdim: bool = False) -> torch.Tensor:
    """`prod` over several axes, or over all if none is given."""
    dims = dims or list(range(x.ndim))
    for dim in dims:
        x = x.prod(dim, keepdim=True)
    return x if keepdim else x.squeeze(dims)


def extreme(x: torch.Tensor, dims: list[int], largest: bool, keepdim: bool = False) -> torch.Tensor:
    """`amax` or `amin`, which for no elements is the far end of the dtype's range."""
    dims = dims or list(range(x.ndim))
    if x.numel():
        return x.amax(dims, keepdim) if largest else x.amin(dims, keepdim)
    ends: tuple[float, float] = (-math.inf, math.inf) if x.is_floating_point() else (False, True)
    if not x.is_floating_point() and x.dtype != torch.bool:
        ends = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    return x.new_full(x.sum(dims, keepdim).shape, ends[not largest])


@operator("CumSum", "CumProd")
@in_int64()
def accumulate(node: OpNode, x: Symbol, axis: Symbol) -> str:
    dim, method = axis.item(), node.op_type.lower()
    flip = f".flip({dim})" if node["reverse"] else ""
    operand = Code(f"{x}{flip}")
    if node["exclusive"]:
        operand = node.call(shift_in, operand, dim, int(method == "cumprod"))
    dtype = "" if x.is_floating or x.dtype == torch.int64 else f", dtype={x}.dtype"
    return f"{operand}.{method}({dim}{dtype}){flip}"


def shift_in(x: torch.Tensor, dim: int, first: int) -> torch.Tensor:
    """Move everything one place along `dim`, with `first` in the place that is left free."""
    shape = list(x.shape)
    shape[dim] = 1
    return torch.cat([x.new_full(shape, first), x], dim).narrow(dim, 0, x.shape[dim])

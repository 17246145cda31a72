"""Operators that find the largest, the smallest or the distinct elements."""

import torch

from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal
from tensorscope.onnx.ops.unsigned import in_int64


@operator("ArgMax", "ArgMin")
@in_int64(ordered=True, converts_back=False)
def arg_extreme(node: OpNode, x: Symbol) -> str:
    axis, method = literal(node["axis"]), node.op_type.lower()
    keep = {"keepdim": True} if node["keepdims"] else {}
    if node.get("select_last_index"):
        return f"{x}.shape[{axis}] - 1 - {node.call(f'{x}.flip({axis}).{method}', axis, **keep)}"
    return node.call(f"{x}.{method}", axis, **keep)


@operator("TopK")
@in_int64(ordered=True)
def top_k_(node: OpNode, x: Symbol, k: Symbol | None = None) -> tuple[Symbol, ...]:
    count, largest = k.item() if k else node["k"], bool(node.get("largest", 1))
    return node.unpack(node.call(top_k, x, count, dim=node["axis"], largest=largest), 2)


def top_k(x: torch.Tensor, k: int, dim: int, largest: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """`topk`, but of equal elements the earlier comes first."""
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return values.narrow(dim, 0, k), indices.narrow(dim, 0, k)


@operator("Unique")
@in_int64(ordered=True)
def unique_(node: OpNode, x: Symbol) -> tuple[Symbol, ...]:
    return node.unpack(node.call(unique, x, node.get("axis"), in_order=bool(node["sorted"])), 4)


def unique(x: torch.Tensor, dim: int | None, in_order: bool) -> tuple[torch.Tensor, ...]:
    """The distinct slices, where each first occurs, which one each of `x` is, and their counts."""
    if dim is None:
        x, dim = x.flatten(), 0
    along = None if x.ndim == 1 else dim  # with an axis torch is far slower
    _, inverse, counts = x.detach().unique(return_inverse=True, return_counts=True, dim=along)
    places = torch.arange(len(inverse), device=x.device)
    first = torch.full_like(counts, len(inverse)).scatter_reduce(0, inverse, places, "amin")
    if not in_order:
        first, order = first.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return x.index_select(dim, first), first, inverse, counts

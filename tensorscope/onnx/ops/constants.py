"""Operators that make a tensor out of a few numbers."""

import math

import numpy as np
import onnx_ir as ir
import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal, to_python
from tensorscope.onnx.reader.weights import to_numpy

_NUMBERS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@operator("Constant")
def constant(node: OpNode) -> Symbol:
    if (tensor := node.get("value", node.get("sparse_value"))) is not None:
        return node.weight(tensor)
    given = [attribute for attribute in _NUMBERS if node.get(attribute) is not None]
    if not given:
        node.refuse("with a string")
    return node.weight(np.array(node[given[0]], _NUMBERS[given[0]]))


@operator("Identity")
def identity(node: OpNode, x: Symbol) -> Symbol:
    return x


@operator("ConstantOfShape")
def constant_of_shape(node: OpNode, shape: Symbol) -> str:
    tensor = node.get("value", ir.tensor(np.zeros(1, np.float32)))
    if tensor.size != 1:
        node.refuse("with a value that is not one number")
    fill = to_python(to_numpy(tensor).reshape(()))
    options = {"dtype": node.dtype(tensor.dtype), "device": node.device}
    if fill in (0, 1) and math.copysign(1, fill) == 1:
        return node.call("torch.ones" if fill else "torch.zeros", shape.tolist(), **options)
    return node.call("torch.full", shape.tolist(), fill, **options)


@operator("Range")
def range_(node: OpNode, start: Symbol, limit: Symbol, delta: Symbol) -> str:
    if start.dtype != torch.int64 or not delta.is_number:
        return node.call(count_from, start, limit, delta)
    # torch raises where the range would be empty.
    end = node.call("max" if delta.const > 0 else "min", start.item(), limit.item())
    if start.is_number and limit.is_number:
        end = literal((max if delta.const > 0 else min)(start.const, limit.const))
    bounds = [start.item(), end, delta.item()]
    if delta.const == 1:
        bounds = [end] if start.const == 0 else bounds[:2]
    return node.call("torch.arange", *bounds, device=node.device)


def count_from(start: torch.Tensor, limit: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    """`arange` in the dtype of its arguments, and empty if `limit` is already passed."""
    dtype = start.dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64
    start, limit, step = (x.reshape(()).to(wide) for x in (start, limit, step))
    count = max(math.ceil((limit - start).item() / step.item()), 0)
    return (start + torch.arange(count, dtype=wide, device=start.device) * step).to(dtype)


@operator("EyeLike")
def eye_like(node: OpNode, x: Symbol) -> str:
    dtype = node.dtype(node["dtype"]) if node.get("dtype") else Code(f"{x}.dtype")
    ones, k = f"torch.ones_like({x}, dtype=torch.bool)", literal(node["k"])
    return f"{ones}.triu({k}).tril({k}).to({dtype})"


@operator("OneHot")
def one_hot_(node: OpNode, indices: Symbol, depth: Symbol, values: Symbol) -> str:
    return node.call(one_hot, indices, depth.item(), values, node["axis"], wraps=node.opset >= 11)


def one_hot(
    indices: torch.Tensor, depth: float, values: torch.Tensor, dim: int, wraps: bool
) -> torch.Tensor:
    """`values[1]` at each index along a new axis, and `values[0]` elsewhere."""
    places = indices.long()
    if wraps:
        places = torch.where(places < 0, places + int(depth), places)
    is_hot = places[..., None] == torch.arange(int(depth), device=places.device)
    return values[is_hot.movedim(-1, dim).long()]

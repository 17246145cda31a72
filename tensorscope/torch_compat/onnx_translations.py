"""Ops that torch's ONNX exporter lacks or gets wrong, for its `custom_translation_table`."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float
) -> tuple[Any, ...]:
    """A batch norm in train mode. The exporter's own would use the running statistics."""
    op: Any = opset18  # and of that, only what can be converted to older opsets
    dtype = ir.DataType.DOUBLE if x.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    axes = op.Constant(value_ints=[0, *range(2, len(x.shape))])

    def wide(value: Any) -> Any:
        return op.Cast(value, to=dtype)

    count = wide(op.Div(op.Size(x), op.Size(mean)))
    centre = op.Div(op.ReduceSum(wide(x), axes, keepdims=False), count)
    centred = op.Sub(wide(x), op.Unsqueeze(centre, axes))
    spread = op.Div(op.ReduceSum(op.Mul(centred, centred), axes, keepdims=False), count)
    rstd = op.Reciprocal(op.Sqrt(op.Add(spread, wide(op.Constant(value_float=eps)))))
    y = op.Mul(centred, op.Unsqueeze(rstd, axes))
    for apply, operand in (op.Mul, weight), (op.Add, bias):
        if operand is not None:
            y = apply(y, op.Unsqueeze(wide(operand), axes))
    return op.Cast(y, to=x.dtype), centre, rstd, op.Identity(mean), op.Identity(var)


def _is_all_true(x: Any) -> Any:
    """With this, torch's distributions check their arguments."""
    op: Any = opset18
    least = op.ReduceMin(op.Cast(x, to=ir.DataType.INT32), keepdims=False)
    return op.Cast(least, to=ir.DataType.BOOL)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._native_batch_norm_legit_functional.default: _batch_norm,
    torch.ops.aten._is_all_true.default: _is_all_true,
}

"""Ops that torch's ONNX exporter translates wrongly, for its `custom_translation_table`."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float
) -> tuple[Any, ...]:
    """A batch norm in train mode. The exporter's own would use the running statistics."""
    op: Any = opset18
    axes = op.Constant(value_ints=[0, *range(2, len(x.shape))])
    wide = x if x.dtype == ir.DataType.DOUBLE else op.Cast(x, to=ir.DataType.FLOAT)
    centre = op.ReduceMean(wide, axes, keepdims=False)
    centred = op.Sub(wide, op.Unsqueeze(centre, axes))
    spread = op.ReduceMean(op.Mul(centred, centred), axes, keepdims=False)
    rstd = op.Reciprocal(op.Sqrt(op.Add(spread, op.CastLike(op.Constant(value_float=eps), spread))))
    y = op.Mul(centred, op.Unsqueeze(rstd, axes))
    for apply, operand in (op.Mul, weight), (op.Add, bias):
        if operand is not None:
            y = apply(y, op.Unsqueeze(op.CastLike(operand, y), axes))
    return op.CastLike(y, x), centre, rstd, op.Identity(mean), op.Identity(var)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._native_batch_norm_legit_functional.default: _batch_norm
}

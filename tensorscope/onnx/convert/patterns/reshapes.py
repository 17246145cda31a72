"""Reshapes to sizes that are Python integers, and the ones that need not happen at all."""

from collections.abc import Sequence

import onnx_ir as ir

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.convert.patterns.context import PatternContext
from tensorscope.onnx.convert.patterns.layers import LayerOutput, apply
from tensorscope.onnx.convert.patterns.sizes import SizeItem, SizeTensor, SizeVariable, items_of
from tensorscope.onnx.lowering.symbols import Symbol


def reshape(context: PatternContext, x: Symbol, shape: Symbol) -> str | Symbol | None:
    """`x.reshape(*x.shape[:2], 12, 64)`. A computed size of 0 means 0, as it does in torch."""
    if (items := items_of(shape)) is None or items.ndim != 1:
        return None
    sizes: list[SizeItem] = items.tolist()
    if 0 in sizes and not context.node.get("allowzero"):
        if not isinstance(shape, SizeTensor):
            return None
        sizes = [
            size or SizeVariable("size", source=x, axis=axis) for axis, size in enumerate(sizes)
        ]
    learn_shape(context.output, [size if isinstance(size, int) else None for size in sizes])
    if whole := _linear_without_flattening(context, x, sizes):
        return whole
    if not isinstance(shape, SizeTensor):
        return None
    own = [
        is_axis(context, size, x, axis) and isinstance(size, SizeVariable)
        for axis, size in enumerate(sizes)
    ]
    leading = [*own, False].index(False)
    parts = [Code(f"{x}.shape[{axis}]") if own[axis] else size for axis, size in enumerate(sizes)]
    if leading > 1:
        parts[:leading] = [Code(f"*{x}.shape[:{leading}]")]
    return context.node.call(f"{x}.reshape", *parts)


def learn_shape(value: Symbol, dims: Sequence[int | ir.SymbolicDim | None]) -> None:
    """Add the rank and the fixed sizes in `dims` to what is known about `value`."""
    known = list(value.dims) if value.dims is not None else [None] * len(dims)
    if len(known) == len(dims):
        pairs = zip(known, dims, strict=True)
        value.dims = ir.Shape(
            [new if isinstance(new, int) and new >= 0 else old for old, new in pairs]
        )


def _linear_without_flattening(
    context: PatternContext, y: Symbol, sizes: list[SizeItem]
) -> Symbol | None:
    """Gemm takes a matrix, so exporters flatten its input and restore the axes afterwards."""
    if not isinstance(y, LayerOutput) or y.layer.callee != "nn.Linear" or y not in context.unshared:
        return None
    x, flat = (isinstance(y.input, Symbol) and context.operands(y.input, "Reshape")) or (None, None)
    items = items_of(flat)
    if not x or items is None or items.shape != (2,) or x.rank != len(sizes) or not sizes:
        return None
    fits = is_axis(context, items[1], x, len(sizes) - 1) and sizes[-1] == y.layer.outputs
    if fits and all(is_axis(context, size, x, axis) for axis, size in enumerate(sizes[:-1])):
        return apply(context, y.layer, x)
    return None


def is_axis(context: PatternContext, size: SizeItem, x: Symbol, axis: int) -> bool:
    """Whether `size` is sure to be `x.shape[axis]`."""
    if isinstance(size, int):
        return size == x.size(axis)
    if size.source is x and size.axis == axis:
        return True
    is_named = context.facts.exact_dim_names and size.dim_name and axis < (x.rank or 0)
    return bool(is_named) and size.dim_name == SizeVariable("size", source=x, axis=axis).dim_name

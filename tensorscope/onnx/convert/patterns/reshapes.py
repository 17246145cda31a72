"""Reshapes to sizes that are Python integers, and the ones that need not happen at all."""

from collections.abc import Sequence

import onnx_ir as ir

from tensorscope.onnx.convert.patterns.context import Site
from tensorscope.onnx.convert.patterns.layers import Applied, apply
from tensorscope.onnx.convert.patterns.sizes import Item, Size, Sizes, items_of
from tensorscope.onnx.lowering.symbols import Code, Value


def reshape(site: Site, x: Value, shape: Value) -> str | Value | None:
    """`x.reshape(*x.shape[:2], 12, 64)`. A computed size of 0 means 0, as it does in torch."""
    if (items := items_of(shape)) is None or items.ndim != 1:
        return None
    sizes: list[Item] = items.tolist()
    if 0 in sizes and not site.node.get("allowzero"):
        if not isinstance(shape, Sizes):
            return None
        sizes = [size or Size("size", source=x, axis=axis) for axis, size in enumerate(sizes)]
    learn_shape(site.output, [size if isinstance(size, int) else None for size in sizes])
    if whole := _linear_without_flattening(site, x, sizes):
        return whole
    if not isinstance(shape, Sizes):
        return None
    own = [
        is_axis(site, size, x, axis) and isinstance(size, Size) for axis, size in enumerate(sizes)
    ]
    leading = [*own, False].index(False)
    parts = [Code(f"{x}.shape[{axis}]") if own[axis] else size for axis, size in enumerate(sizes)]
    if leading > 1:
        parts[:leading] = [Code(f"*{x}.shape[:{leading}]")]
    return site.node.call(f"{x}.reshape", *parts)


def learn_shape(value: Value, dims: Sequence[int | ir.SymbolicDim | None]) -> None:
    """Add the rank and the fixed sizes in `dims` to what is known about `value`."""
    known = list(value.dims) if value.dims is not None else [None] * len(dims)
    if len(known) == len(dims):
        pairs = zip(known, dims, strict=True)
        value.dims = ir.Shape(
            [new if isinstance(new, int) and new >= 0 else old for old, new in pairs]
        )


def _linear_without_flattening(site: Site, y: Value, sizes: list[Item]) -> Value | None:
    """Gemm takes a matrix, so exporters flatten its input and restore the axes afterwards."""
    if not isinstance(y, Applied) or y.layer.callee != "nn.Linear" or y not in site.unshared:
        return None
    x, flat = (isinstance(y.input, Value) and site.operands(y.input, "Reshape")) or (None, None)
    items = items_of(flat)
    if not x or items is None or items.shape != (2,) or x.rank != len(sizes) or not sizes:
        return None
    fits = is_axis(site, items[1], x, len(sizes) - 1) and sizes[-1] == y.layer.outputs
    if fits and all(is_axis(site, size, x, axis) for axis, size in enumerate(sizes[:-1])):
        return apply(site, y.layer, x)
    return None


def is_axis(site: Site, size: Item, x: Value, axis: int) -> bool:
    """Whether `size` is sure to be `x.shape[axis]`."""
    if isinstance(size, int):
        return size == x.size(axis)
    if size.source is x and size.axis == axis:
        return True
    is_named = site.history.exact_symbols and size.symbol and axis < (x.rank or 0)
    return bool(is_named) and size.symbol == Size("size", source=x, axis=axis).symbol

"""Plainer code for operators whose sizes are known as integers, or which do nothing."""

import torch

from tensorscope.onnx.convert.patterns.context import PatternContext
from tensorscope.onnx.convert.patterns.reshapes import is_axis
from tensorscope.onnx.convert.patterns.sizes import SizeItem, SizeTensor, SizeVariable
from tensorscope.onnx.lowering.symbols import Symbol, literal, to_python
from tensorscope.onnx.ops.resizing import TORCH_MODES
from tensorscope.onnx.ops.slicing import OPEN_END, subscript
from tensorscope.onnx.ops.sliding import non_default
from tensorscope.onnx.reader.weights import to_numpy


def arange(context: PatternContext, start: Symbol, limit: Symbol, delta: Symbol) -> str | None:
    end = _scalar(limit)
    if end and end.natural and (start.const, delta.const) == (0, 1):
        return context.node.call("torch.arange", end, device=context.node.device)
    return None


def select(context: PatternContext, x: Symbol, indices: Symbol) -> str | None:
    index = _scalar(indices)
    return subscript(x, {context.node.axis(x): literal(index)}) if index else None


def expand(context: PatternContext, x: Symbol, shape: Symbol) -> str | Symbol | None:
    """ONNX keeps an axis where the size is 1, so `expand` is right only if that cannot matter."""
    sizes = _vector(shape)
    if not sizes or x.rank is None or x.rank > len(sizes):
        return None
    new = len(sizes) - x.rank
    for axis, size in enumerate(sizes[new:]):
        if size == 1 or is_axis(context, size, x, axis):
            sizes[new + axis] = -1
        elif isinstance(size, SizeVariable) and x.size(axis) != 1:
            return None
    return x if set(sizes) == {-1} and not new else context.node.call(f"{x}.expand", *sizes)


def fill_like(context: PatternContext, shape: Symbol) -> str | None:
    sizes, tensor = _vector(shape), context.node.get("value")
    x = next((size.source for size in sizes if isinstance(size, SizeVariable)), None)
    if not x or x.rank != len(sizes) or x.dtype != context.output.dtype or x.dtype != torch.float32:
        return None
    if not all(is_axis(context, size, x, axis) for axis, size in enumerate(sizes)):
        return None
    fill = 0.0 if tensor is None else to_numpy(tensor).item()
    if name := {"0.0": "zeros", "1.0": "ones"}.get(str(fill)):
        return f"torch.{name}_like({x})"
    is_huge = abs(fill) > 1e38  # fewer digits could overflow
    return context.node.call(
        "torch.full_like", x, fill if is_huge else to_python(to_numpy(tensor).reshape(()))
    )


def pad(context: PatternContext, x: Symbol, *rest: Symbol | None) -> str | None:
    pads, fill, axes = (*rest, None, None, None)[:3]
    sizes = _vector(pads)
    if not sizes or axes or context.node["mode"] != "constant" or (fill and not fill.is_number):
        return None
    pairs = list(zip(sizes, sizes[len(sizes) // 2 :], strict=False))
    while pairs[0] == (0, 0):
        del pairs[0]
    options = {"value": fill.item()} if fill and fill.const else {}
    return context.node.call("F.pad", x, tuple(n for pair in pairs[::-1] for n in pair), **options)


def interpolate(context: PatternContext, x: Symbol, *rest: Symbol | None) -> str | None:
    """A smooth Resize of the spatial axes to computed sizes, as in a U-Net."""
    node, sizes = context.node, _vector(rest[2]) if len(rest) == 3 else []
    mode = TORCH_MODES.get((node["mode"], len(sizes) - 2))
    if (
        not mode
        or not x.is_floating
        or any(map(node.get, ("axes", "antialias", "exclude_outside")))
    ):
        return None
    coordinates = node["coordinate_transformation_mode"]
    is_usual = (
        coordinates in ("half_pixel", "align_corners")
        and node.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        and node["cubic_coeff_a"] == -0.75
    )
    if not is_usual or not all(is_axis(context, sizes[axis], x, axis) for axis in (0, 1)):
        return None
    options = non_default(align_corners=(coordinates == "align_corners", False))
    return node.call("F.interpolate", x, tuple(sizes[2:]), mode=mode, **options)


def whole_slice(context: PatternContext, x: Symbol, *rest: Symbol | None) -> Symbol | None:
    starts, ends, _, steps = ([*(v.const if v else [1] for v in rest), [1], [1], [1], [1]])[:4]
    is_open = isinstance(ends, list) and len(ends) == 1 and ends[0] >= OPEN_END
    return x if starts == [0] and is_open and steps == [1] else None


def and_true(context: PatternContext, a: Symbol, b: Symbol) -> Symbol | None:
    return b if a.const is True else a if b.const is True else None


def _scalar(value: Symbol) -> SizeVariable | None:
    return value.items.item() if isinstance(value, SizeTensor) and value.items.ndim == 0 else None


def _vector(value: Symbol | None) -> list[SizeItem]:
    return list(value.items) if isinstance(value, SizeTensor) and value.items.ndim == 1 else []

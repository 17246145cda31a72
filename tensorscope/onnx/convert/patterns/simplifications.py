"""Plainer code for operators whose sizes are known as integers, or which do nothing."""

import torch

from tensorscope.onnx.convert.patterns.context import Site
from tensorscope.onnx.convert.patterns.reshapes import is_axis
from tensorscope.onnx.convert.patterns.sizes import Item, Size, Sizes
from tensorscope.onnx.lowering.symbols import Value, literal, to_python
from tensorscope.onnx.ops.resizing import TORCH_MODES
from tensorscope.onnx.ops.slicing import OPEN_END, subscript
from tensorscope.onnx.ops.sliding import unusual
from tensorscope.onnx.reader.weights import to_numpy


def arange(site: Site, start: Value, limit: Value, delta: Value) -> str | None:
    end = _scalar(limit)
    if end and end.natural and (start.const, delta.const) == (0, 1):
        return site.node.call("torch.arange", end, device=site.node.device)
    return None


def select(site: Site, x: Value, indices: Value) -> str | None:
    index = _scalar(indices)
    return subscript(x, {site.node.axis(x): literal(index)}) if index else None


def expand(site: Site, x: Value, shape: Value) -> str | Value | None:
    """ONNX keeps an axis where the size is 1, so `expand` is right only if that cannot matter."""
    sizes = _vector(shape)
    if not sizes or x.rank is None or x.rank > len(sizes):
        return None
    new = len(sizes) - x.rank
    for axis, size in enumerate(sizes[new:]):
        if size == 1 or is_axis(site, size, x, axis):
            sizes[new + axis] = -1
        elif isinstance(size, Size) and x.size(axis) != 1:
            return None
    return x if set(sizes) == {-1} and not new else site.node.call(f"{x}.expand", *sizes)


def fill_like(site: Site, shape: Value) -> str | None:
    sizes, tensor = _vector(shape), site.node.get("value")
    x = next((size.source for size in sizes if isinstance(size, Size)), None)
    if not x or x.rank != len(sizes) or x.dtype != site.output.dtype or x.dtype != torch.float32:
        return None
    if not all(is_axis(site, size, x, axis) for axis, size in enumerate(sizes)):
        return None
    fill = 0.0 if tensor is None else to_numpy(tensor).item()
    if name := {"0.0": "zeros", "1.0": "ones"}.get(str(fill)):
        return f"torch.{name}_like({x})"
    is_huge = abs(fill) > 1e38  # fewer digits could overflow
    return site.node.call(
        "torch.full_like", x, fill if is_huge else to_python(to_numpy(tensor).reshape(()))
    )


def pad(site: Site, x: Value, *rest: Value | None) -> str | None:
    pads, fill, axes = (*rest, None, None, None)[:3]
    sizes = _vector(pads)
    if not sizes or axes or site.node["mode"] != "constant" or (fill and not fill.is_number):
        return None
    pairs = list(zip(sizes, sizes[len(sizes) // 2 :], strict=False))
    while pairs[0] == (0, 0):
        del pairs[0]
    options = {"value": fill.item()} if fill and fill.const else {}
    return site.node.call("F.pad", x, tuple(n for pair in pairs[::-1] for n in pair), **options)


def interpolate(site: Site, x: Value, *rest: Value | None) -> str | None:
    """A smooth Resize of the spatial axes to computed sizes, as in a U-Net."""
    node, sizes = site.node, _vector(rest[2]) if len(rest) == 3 else []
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
    if not is_usual or not all(is_axis(site, sizes[axis], x, axis) for axis in (0, 1)):
        return None
    options = unusual(align_corners=(coordinates == "align_corners", False))
    return node.call("F.interpolate", x, tuple(sizes[2:]), mode=mode, **options)


def whole_slice(site: Site, x: Value, *rest: Value | None) -> Value | None:
    starts, ends, _, steps = ([*(v.const if v else [1] for v in rest), [1], [1], [1], [1]])[:4]
    is_open = isinstance(ends, list) and len(ends) == 1 and ends[0] >= OPEN_END
    return x if starts == [0] and is_open and steps == [1] else None


def and_true(site: Site, a: Value, b: Value) -> Value | None:
    return b if a.const is True else a if b.const is True else None


def _scalar(value: Value) -> Size | None:
    return value.items.item() if isinstance(value, Sizes) and value.items.ndim == 0 else None


def _vector(value: Value | None) -> list[Item]:
    return list(value.items) if isinstance(value, Sizes) and value.items.ndim == 1 else []

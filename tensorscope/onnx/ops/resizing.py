"""Resize and its forerunner, Upsample."""

import math

import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.sliding import compact, non_default

_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "coordinate_transformation_mode": (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "tf_half_pixel_for_nn",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    ),
}
TORCH_MODES = {
    ("linear", 1): "linear",
    ("linear", 2): "bilinear",
    ("linear", 3): "trilinear",
    ("cubic", 2): "bicubic",
}


@operator("Upsample", until=10)
@operator("Resize", since=10, until=10)
def upsample(node: OpNode, x: Symbol, scales: Symbol | None = None) -> str:
    mode = _choice(node, "mode")
    factors = scales.const if scales else node["scales"]
    if (
        mode == "nearest"
        and _scales_by_powers_of_two(factors)
        and x.dtype
        and x.dtype.is_floating_point
    ):
        return node.call("F.interpolate", x, scale_factor=compact(factors[2:]))
    options = {"mode": mode, "coordinates": "asymmetric", "rounding": "towards_scale"}
    return node.call(resample, x, scales.tolist() if scales else factors, **options)


@operator("Resize", since=11)
def resize(
    node: OpNode,
    x: Symbol,
    roi: Symbol | None = None,
    scales: Symbol | None = None,
    sizes: Symbol | None = None,
) -> str:
    mode, rounding, policy, coordinates = (_choice(node, name) for name in _CHOICES)
    # Opset 11 cannot leave out the scales, and gives an empty tensor.
    given = {"scales": scales, "sizes": sizes}
    given = {name: value for name, value in given.items() if value and value.shape != (0,)}
    if not given:
        node.refuse("with neither scales nor sizes")
    options = non_default(
        axes=(node.get("axes"), None),
        policy=(policy, "stretch"),
        antialias=(bool(node.get("antialias")), False),
        exclude_outside=(bool(node["exclude_outside"]), False),
        cubic_a=(node["cubic_coeff_a"] if mode == "cubic" else -0.75, -0.75),
    )
    constants = {name: value.const for name, value in given.items() if value}
    if not options and (plain := _interpolate(node, x, mode, coordinates, rounding, **constants)):
        return plain
    if coordinates == "tf_crop_and_resize":
        options |= {"roi": roi and roi.tolist(), "outside": node["extrapolation_value"]}
    if mode == "nearest":
        options["rounding"] = rounding
    target = {name: value.tolist() for name, value in given.items() if value}
    return node.call(resample, x, **target, mode=mode, coordinates=coordinates, **options)


def _choice(node: OpNode, attribute: str) -> str:
    choice = str(node.get(attribute, _CHOICES[attribute][0]))
    if choice not in _CHOICES[attribute]:
        node.refuse(f"with {attribute} {choice!r}")
    return choice


def _scales_by_powers_of_two(scales: list[float] | None) -> bool:
    """Whether only spatial axes grow, by powers of two, at which no coordinate is rounded."""
    if not scales or not 3 <= len(scales) <= 5 or scales[:2] != [1, 1]:
        return False
    return all(scale >= 1 and math.frexp(scale)[0] == 0.5 for scale in scales)


def _interpolate(
    node: OpNode,
    x: Symbol,
    mode: str,
    coordinates: str,
    rounding: str,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
) -> Code | None:
    """A call of `F.interpolate`, where that is sure to give the same."""
    target: dict[str, object]
    if not x.dtype or not x.dtype.is_floating_point:
        return None
    is_centered = coordinates in ("half_pixel", "pytorch_half_pixel")
    if scales and _scales_by_powers_of_two(scales):
        target, rank = {"scale_factor": compact(scales[2:])}, len(scales) - 2
        if mode == "nearest":
            floors = (coordinates, rounding) == ("asymmetric", "floor")
            same = floors or (is_centered and rounding.startswith("round"))
            return node.call("F.interpolate", x, **target) if same else None
    elif sizes and x.shape and tuple(sizes[:2]) == x.shape[:2] and 1 not in sizes[2:]:
        target, rank = {"size": tuple(sizes[2:])}, len(sizes) - 2
    else:
        return None
    if (mode, rank) not in TORCH_MODES or not (is_centered or coordinates == "align_corners"):
        return None
    corners = non_default(align_corners=(not is_centered, False))
    return node.call("F.interpolate", x, **target, mode=TORCH_MODES[mode, rank], **corners)


def resample(
    x: torch.Tensor,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    mode: str,
    coordinates: str,
    rounding: str = "",
    axes: list[int] | None = None,
    policy: str = "stretch",
    roi: list[float] | None = None,
    outside: float = 0.0,
    antialias: bool = False,
    exclude_outside: bool = False,
    cubic_a: float = -0.75,
) -> torch.Tensor:
    """ONNX's Resize, one axis after another."""
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    # In float32 like onnxruntime, since the last bit can decide a size or a neighbor.
    before = torch.tensor([x.shape[axis] for axis in axes], dtype=torch.float32, device="cpu")
    factors = before.new_tensor(sizes) / before if sizes else before.new_tensor(scales)
    if sizes and policy != "stretch":
        factors = (factors.min() if policy == "not_larger" else factors.max()).expand(len(axes))
        sizes = (before * factors + 0.5).long().tolist()
    sizes = sizes or (before * factors).long().tolist()
    y = x if mode == "nearest" else x.to(torch.promote_types(x.dtype, torch.float32))
    for index, (axis, size, scale) in enumerate(zip(axes, sizes, factors.tolist(), strict=True)):
        length, span = x.shape[axis], roi[index :: len(axes)] if roi else [0.0, 1.0]
        if size == length and scale == 1 and span == [0, 1]:
            continue
        source = source_coordinates(length, size, scale, coordinates, span)
        shape = [size, *[1] * (x.ndim - 1 - axis)]
        if mode == "nearest":
            nearest = nearest_pixels(source, rounding, scale).clamp(0, length - 1)
            y = y.index_select(axis, nearest.to(x.device))
        else:
            taps, weights = filter_taps(source, mode, min(scale, 1) if antialias else 1, cubic_a)
            if exclude_outside:
                weights = weights * ((taps >= 0) & (taps < length))
            weights = (weights / weights.sum(0)).nan_to_num().to(y).reshape(len(taps), *shape)
            pairs = zip(taps.clamp(0, length - 1).to(x.device), weights, strict=True)
            terms = [y.index_select(axis, tap) * weight for tap, weight in pairs]
            y = sum(terms[1:], terms[0])
        if roi:
            is_outside = (source < 0) | (source > length - 1)
            y = y.masked_fill(is_outside.to(x.device).reshape(shape), outside)
    if y.is_floating_point() and not x.is_floating_point():
        y = y.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return y.to(x.dtype)


def source_coordinates(
    length: int, size: int, scale: float, coordinates: str, span: list[float]
) -> torch.Tensor:
    """Where each of `size` new pixels lies among `length` old ones."""
    pixels = torch.arange(size, dtype=torch.float32, device="cpu")
    if coordinates == "asymmetric":
        return pixels / scale
    if coordinates == "tf_half_pixel_for_nn":
        return (pixels + 0.5) / scale
    if coordinates in ("align_corners", "tf_crop_and_resize"):
        start, end = pixels.new_tensor(span[0]), pixels.new_tensor(span[1])
        if size == 1:
            return pixels + (coordinates != "align_corners") * (start + end) / 2 * (length - 1)
        return start * (length - 1) + pixels * (end - start) * (length - 1) / (size - 1)
    if coordinates == "pytorch_half_pixel" and size == 1:
        return pixels
    if coordinates == "half_pixel_symmetric":
        adjustment = size / (pixels.new_tensor(scale) * length)
        return (length / 2 * (1 - adjustment) + (pixels.double() + 0.5) / scale - 0.5).float()
    return (pixels + 0.5) / scale - 0.5


def nearest_pixels(source: torch.Tensor, rounding: str, scale: float) -> torch.Tensor:
    """The pixel that each coordinate rounds to. Before opset 11 the scale chose which way."""
    if rounding == "towards_scale":
        rounding = "ceil" if scale < 1 else "floor"
    if rounding.startswith("round"):  # a tie that float32 just missed is still a tie
        below, tie = source.floor(), 0.5 + (1e-6 if rounding == "round_prefer_floor" else -1e-6)
        return below.long() + (source - below > tie)
    return (source.floor() if rounding == "floor" else source.ceil()).long()


def filter_taps(
    source: torch.Tensor, mode: str, narrowing: float, a: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The pixels around each coordinate and their weights, a row for each tap of the filter."""
    reach = math.ceil((1 if mode == "linear" else 2) / narrowing)
    taps = source.floor().long() + torch.arange(1 - reach, 1 + reach, device="cpu")[:, None]
    distance = (taps - source.double()).abs() * narrowing
    if mode == "linear":
        return taps, (1 - distance).clamp(min=0)
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return taps, torch.where(distance <= 1, near, far * (distance < 2))

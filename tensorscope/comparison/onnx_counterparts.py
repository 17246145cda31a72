"""What an ONNX node must be set to, if it is to do what a PyTorch op does."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tensorscope.comparison.outline import Operation


class Wanted(NamedTuple):
    """An op's `key=value` calls for the node's `name` to be one of `accepted`."""

    key: str
    value: Any
    name: str
    accepted: tuple[Any, ...]


Rule = Callable[[Operation, Mapping[str, Any]], Iterator[Wanted]]  # it gets the node's settings

_INTERPOLATIONS = {"nearest": "nearest", "nearest-exact": "nearest", "bicubic": "cubic"}
_PADDINGS = {"replicate": "edge", "circular": "wrap"}


def _same(**names: tuple[str, Any]) -> Rule:
    """For each of the op's keys, the node's name for it and torch's default."""

    def rule(op: Operation, _: Mapping[str, Any]) -> Iterator[Wanted]:
        for key, (name, default) in names.items():
            if (value := op.attributes.get(key, default)) is not None and value != "<tensor>":
                yield Wanted(key, value, name, (value,))

    return rule


def _fixed(**values: Any) -> Rule:
    """What the op has no setting for."""
    return lambda op, _: (Wanted("", None, name, (x,)) for name, x in values.items())


def _axis(op: Operation, _: Mapping[str, Any]) -> Iterator[Wanted]:
    dim = op.attributes.get("dim")
    if isinstance(dim, int) and op.inputs and (rank := len(op.inputs[0].shape)):
        yield Wanted("dim", dim, "axis", (dim % rank, dim % rank - rank))


def _axes(op: Operation, node: Mapping[str, Any]) -> Iterator[Wanted]:
    dim: Any = op.attributes.get("dim")
    if dim is not None and op.inputs and isinstance(axes := node.get("axes"), tuple):
        rank, dims = len(op.inputs[0].shape) or 1, dim if isinstance(dim, tuple) else (dim,)
        is_same = {x % rank for x in dims} == {x % rank for x in axes}
        yield Wanted("dim", dim, "axes", (axes if is_same else dims,))


def _window(op: Operation, node: Mapping[str, Any]) -> Iterator[Wanted]:
    """An exporter may pad in a node of its own, and then the sizes of the inputs differ."""
    rank = len(op.outputs[0].shape) - 2 if op.outputs else 0
    is_pool = "kernel_size" in op.attributes
    names = {"kernel_size": "kernel_shape", "stride": "strides", "dilation": "dilations"}
    for key, name in (*names.items(), ("padding", "pads")):
        value: Any = op.attributes.get(key)
        if key == "stride" and is_pool and not value:
            value = op.attributes["kernel_size"]
        if name in node and isinstance(value, int | tuple) and node.get("auto_pad") == "NOTSET":
            sizes = value if isinstance(value, tuple) else (value,)
            sizes = sizes * rank if len(sizes) == 1 else sizes
            if name != "pads" or (any(node[name]) and not op.attributes.get("ceil_mode")):
                yield Wanted(key, value, name, (sizes * 2 if name == "pads" else sizes,))


def _counts_padding(op: Operation, node: Mapping[str, Any]) -> Iterator[Wanted]:
    if any(node.get("pads", ())):
        yield from _same(count_include_pad=("count_include_pad", True))(op, node)


def _interpolation(op: Operation, node: Mapping[str, Any]) -> Iterator[Wanted]:
    mode, corners = op.attributes.get("mode"), op.attributes.get("align_corners")
    if not isinstance(mode, str):
        return
    yield Wanted("mode", mode, "mode", (kind := _INTERPOLATIONS.get(mode, "linear"),))
    name, halves = "coordinate_transformation_mode", ("half_pixel", "pytorch_half_pixel")
    if node.get("mode") != kind:
        return
    if kind == "nearest":
        yield Wanted("mode", mode, name, ("asymmetric",) if mode == kind else halves)
        rounding = "floor" if mode == kind else "round_prefer_ceil"
        yield Wanted("mode", mode, "nearest_mode", (rounding,))
    else:
        yield Wanted(
            "align_corners", bool(corners), name, ("align_corners",) if corners else halves
        )
        yield from _same(antialias=("antialias", False))(op, node)
    if kind == "cubic":
        yield Wanted(
            "", None, "cubic_coeff_a", (-0.5 if op.attributes.get("antialias") else -0.75,)
        )


def _sampling(op: Operation, _: Mapping[str, Any]) -> Iterator[Wanted]:
    if isinstance(mode := op.attributes.get("mode"), str):
        yield Wanted("mode", mode, "mode", (mode, mode.removeprefix("bi")))
    corners = bool(op.attributes.get("align_corners"))
    yield Wanted("align_corners", corners, "align_corners", (corners,))


def _padding(op: Operation, _: Mapping[str, Any]) -> Iterator[Wanted]:
    if isinstance(mode := op.attributes.get("mode", "constant"), str):
        yield Wanted("mode", mode, "mode", (_PADDINGS.get(mode, mode),))


def _operand(op: Operation, node: Mapping[str, Any]) -> Iterator[Wanted]:
    numbers = [x for key, x in op.attributes.items() if key in ("input", "other", "exponent")]
    names = [x for x in ("A", "B", "X", "Y") if isinstance(node.get(x), int | float)]
    if len(numbers) == len(names) == 1 and "alpha" not in op.attributes:
        yield Wanted("operand", numbers[0], names[0], (numbers[0],))


def _normalised_axes(op: Operation, _: Mapping[str, Any]) -> Iterator[Wanted]:
    shape = op.attributes.get("normalized_shape")
    if isinstance(shape, tuple) and op.inputs:
        first = len(op.inputs[0].shape) - len(shape)
        yield Wanted("normalized_shape", shape, "axis", (-len(shape), first))


_EPS = _same(eps=("epsilon", 1e-5))
_CEIL = _same(ceil_mode=("ceil_mode", False))

# By the op's name without `1d`, `2d` or `3d`: the operators that can stand for it, and the rules.
COUNTERPARTS: dict[str, tuple[tuple[str, ...], tuple[Rule, ...]]] = {
    "layer_norm": (("LayerNormalization",), (_EPS, _normalised_axes)),
    "rms_norm": (("RMSNormalization",), (_same(eps=("epsilon", None)), _normalised_axes)),
    "batch_norm": (("BatchNormalization",), (_EPS,)),
    "instance_norm": (("InstanceNormalization",), (_EPS,)),
    "group_norm": (("InstanceNormalization", "GroupNormalization"), (_EPS,)),
    "softmax": (("Softmax",), (_axis,)),
    "log_softmax": (("LogSoftmax",), (_axis,)),
    "gelu": (("Gelu",), (_same(approximate=("approximate", "none")),)),
    "leaky_relu": (("LeakyRelu",), (_same(negative_slope=("alpha", 0.01)),)),
    "elu": (("Elu",), (_same(alpha=("alpha", 1.0)),)),
    "celu": (("Celu",), (_same(alpha=("alpha", 1.0)),)),
    "hardsigmoid": (("HardSigmoid",), (_fixed(alpha=1 / 6, beta=0.5),)),
    "hardtanh": (("Clip",), (_same(min_val=("min", -1.0), max_val=("max", 1.0)),)),
    "clamp": (("Clip",), (_same(min=("min", None), max=("max", None)),)),
    "conv": (("Conv",), (_window, _same(groups=("group", None)))),
    "conv_transpose": (("ConvTranspose",), (_window, _same(groups=("group", None)))),
    "max_pool": (("MaxPool",), (_window, _CEIL)),
    "avg_pool": (("AveragePool",), (_window, _CEIL, _counts_padding)),
    "interpolate": (("Resize", "Upsample"), (_interpolation,)),
    "grid_sample": (("GridSample",), (_sampling, _same(padding_mode=("padding_mode", None)))),
    "pad": (("Pad",), (_padding, _same(value=("constant_value", None)))),
    "pixel_shuffle": (("DepthToSpace",), (_fixed(mode="CRD"),)),
    "linear": (("Gemm",), (_fixed(alpha=1.0, beta=1.0),)),
    "cumsum": (("CumSum",), (_axis, _fixed(exclusive=0, reverse=0))),
    "topk": (("TopK",), (_axis, _same(largest=("largest", True)))),
    "argmax": (("ArgMax",), (_axis, _fixed(select_last_index=0))),
    "argmin": (("ArgMin",), (_axis, _fixed(select_last_index=0))),
    "cat": (("Concat",), (_axis,)),
    "gather": (("GatherElements",), (_axis,)),
    "scatter_add": (("ScatterElements",), (_axis, _fixed(reduction="add"))),
    "remainder": (("Mod",), (_fixed(fmod=0),)),
    "fmod": (("Mod",), (_fixed(fmod=1),)),
    "tril": (("Trilu",), (_fixed(upper=0), _same(diagonal=("k", 0)))),
    "triu": (("Trilu",), (_fixed(upper=1), _same(diagonal=("k", 0)))),
    **{x: ((f"Reduce{x.title()}",), (_axes,)) for x in ("sum", "mean", "prod")},
    **{x: ((x.title(),), (_operand,)) for x in ("add", "sub", "mul", "div", "pow")},
}

# What an operator does until the opset that lets a file choose.
BEFORE_OPSET: dict[tuple[str, str], tuple[int, Any]] = {
    **{(x, "coordinate_transformation_mode"): (11, "asymmetric") for x in ("Resize", "Upsample")},
    **{(x, "antialias"): (18, 0) for x in ("Resize", "Upsample")},
    **{(x, "ceil_mode"): (10, 0) for x in ("MaxPool", "AveragePool")},
    ("DepthToSpace", "mode"): (11, "DCR"),
    ("ScatterElements", "reduction"): (16, "none"),
    ("RoiAlign", "coordinate_transformation_mode"): (16, "output_half_pixel"),
}

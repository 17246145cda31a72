"""Batch, group and layer norms, also where they are spelled out."""

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.convert.constructors import constructor
from tensorscope.onnx.convert.patterns.context import PatternContext, both_orders
from tensorscope.onnx.convert.patterns.layers import new_layer, stored_shape
from tensorscope.onnx.convert.patterns.reshapes import is_axis
from tensorscope.onnx.convert.patterns.sizes import items_of
from tensorscope.onnx.convert.state_tensors import content, is_constant
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.sliding import non_default


def batch_norm(context: PatternContext, x: Symbol, *weights: Symbol) -> Symbol | None:
    node, shape = context.node, stored_shape(weights[0])
    is_plain = not node.get("training_mode") and node.get("spatial", 1) and node["epsilon"] > 0
    is_regular = len(shape) == 1 and all(stored_shape(weight) == shape for weight in weights)
    if not (is_plain and is_regular and x.rank in (2, 3, 4, 5) and x.dtype == weights[0].dtype):
        return None
    made_by = constructor(
        f"nn.BatchNorm{max((x.rank or 0) - 2, 1)}d",
        {"num_features": shape[0]},
        eps=(node["epsilon"], 1e-5),
        momentum=(round(1 - node["momentum"], 7), 0.1),
    )
    names = "weight", "bias", "running_mean", "running_var"
    return new_layer(context, "norm", made_by, x, dict(zip(names, weights, strict=True)))


def group_norm(context: PatternContext, normalized: Symbol, shape: Symbol) -> str | None:
    """Exporters fold each group into one channel of an instance norm, and unfold it again."""
    norm = context.node.maker(normalized, "InstanceNormalization")
    if not norm or len(parts := context.operands(normalized, norm.op_type)) != 3:
        return None
    (grouped, scale, bias), sizes = parts, items_of(shape)
    x, folded = context.operands(grouped, "Reshape") or (None, None)
    if not x or not folded or sizes is None or sizes.shape != (x.rank,):
        return None
    groups = scale.size(0) or 0
    is_plain = (
        folded.const == [0, groups, -1]
        and groups
        and (x.size(1) or 1) % groups == 0
        and all(is_constant(v) and (content(v) == n).all() for v, n in ((scale, 1), (bias, 0)))
    )
    if not is_plain or not all(is_axis(context, size, x, axis) for axis, size in enumerate(sizes)):
        return None
    return context.node.call(
        "F.group_norm", x, groups, **non_default(eps=(norm.attributes["epsilon"], 1e-5))
    )


def layer_norm(
    context: PatternContext, x: Symbol, weight: Symbol, bias: Symbol | None = None
) -> Symbol | None:
    shape, axis = stored_shape(weight), context.node["axis"]
    if len(shape) not in (-axis, (x.rank or 0) - axis) or (bias and stored_shape(bias) != shape):
        return None
    return _normalize(context, x, weight, bias, context.node["epsilon"])


def _normalize(
    context: PatternContext, x: Symbol, weight: Symbol, bias: Symbol | None, eps: float
) -> Symbol | None:
    shape = stored_shape(weight)
    sizes = [x.size(axis) for axis in range(-len(shape), 0)]
    if not shape or any(size == 1 != actual for size, actual in zip(shape, sizes, strict=True)):
        return None  # the weight may broadcast
    made_by = constructor(
        "nn.LayerNorm",
        {"normalized_shape": shape[0] if len(shape) == 1 else tuple(shape)},
        eps=(eps, 1e-5),
        bias=(bool(bias), True),
    )
    return new_layer(
        context, "norm", made_by, x, {"weight": weight, "bias": bias}, outputs=shape[-1]
    )


def scale_normalized(context: PatternContext, a: Symbol, b: Symbol) -> Symbol | None:
    for normalized, weight in both_orders([a, b]):
        if len(stored_shape(weight)) == 1 and (
            found := _standardized(context, *context.operands(normalized, "Div"))
        ):
            return _normalize(context, found[0], weight, None, found[1])
    return None


def bare_layer_norm(context: PatternContext, centred: Symbol, deviation: Symbol) -> str | None:
    if not (found := _standardized(context, centred, deviation)):
        return None
    x, eps = found
    shape = (x.size(-1),) if x.size(-1) else Code(f"{x}.shape[-1:]")
    return context.node.call("F.layer_norm", x, shape, eps=eps)


def _standardized(context: PatternContext, *quotient: Symbol) -> tuple[Symbol, float] | None:
    """The `x` and `eps` of (x - mean(x)) / sqrt(mean((x - mean(x))²) + eps) on the last axis."""
    if len(quotient) != 2 or not (difference := context.operands(quotient[0], "Sub")):
        return None
    centred, (x, mean) = quotient[0], difference
    if _averaged(context, mean) is not x or not x.is_floating:
        return None
    for total in context.operands(quotient[1], "Sqrt"):
        for variance, eps in both_orders(context.operands(total, "Add")):
            square = _averaged(context, variance)
            is_power = context.other_operand(square, "Pow", 2) is centred
            if eps.is_number and (is_power or context.operands(square, "Mul") == [centred] * 2):
                return x, eps.const
    return None


def _averaged(context: PatternContext, mean: Symbol) -> Symbol | None:
    maker = context.node.maker(mean, "ReduceMean")
    if not maker or not (x := maker.inputs[0]) or not maker.attributes["keepdims"]:
        return None
    return x if maker.axes in ([-1], [(x.rank or 0) - 1]) else None

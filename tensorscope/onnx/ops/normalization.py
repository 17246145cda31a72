"""Normalizations, and dropout."""

import torch
import torch.nn.functional as F

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.sliding import non_default

_Outputs = str | Symbol | tuple[str | Symbol, ...]


@operator("BatchNormalization")
def batch_norm(
    node: OpNode, x: Symbol, scale: Symbol, bias: Symbol, mean: Symbol, var: Symbol
) -> _Outputs:
    node.freeze(mean)
    node.freeze(var)
    if node.get("training_mode"):
        arguments = x, mean, var, scale, bias, node["epsilon"], node["momentum"]
        return node.unpack(node.call(batch_norm_training, *arguments), 3)
    dtypes = {value.dtype for value in (x, scale, bias, mean, var)} - {None}
    if len(dtypes) > 1 or x.rank == 1 or not node.get("spatial", 1) or node["epsilon"] <= 0:
        return node.call(normalize_channels, x, mean, var, scale, bias, node["epsilon"])
    statistics = fixed(node, mean), fixed(node, var)
    return node.call("F.batch_norm", x, *statistics, scale, bias, **_eps(node))


def fixed(node: OpNode, value: Symbol) -> Symbol | Code:
    """An argument that torch has no gradient for, and refuses if it asks for one."""
    node.freeze(value)
    return value if value.kind == "buffer" else Code(f"{value}.detach()")


def normalize_channels(
    x: torch.Tensor,
    mean: torch.Tensor,
    var: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor,
    eps: float,
) -> torch.Tensor:
    """Batch norm for any mix of dtypes, with statistics per channel or per element."""
    shape = [*mean.shape, *[1] * (x.ndim - 1 - mean.ndim)]
    y = (x - mean.reshape(shape)) / (var.reshape(shape) + eps).sqrt()
    return (y * scale.reshape(shape) + bias.reshape(shape)).to(x.dtype)


def batch_norm_training(
    x: torch.Tensor,
    mean: torch.Tensor,
    var: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor,
    eps: float,
    momentum: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Normalize by the batch's statistics, and give the new running mean and variance too."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    new_var, new_mean = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
    return (
        normalize_channels(x, new_mean, new_var, scale, bias, eps),
        (mean * momentum + new_mean * (1 - momentum)).to(mean.dtype),
        (var * momentum + new_var * (1 - momentum)).to(var.dtype),
    )


# onnxruntime's optimizer writes this operator into files of any opset.
@operator("LayerNormalization", since=1)
def layer_norm(node: OpNode, x: Symbol, scale: Symbol, bias: Symbol | None = None) -> _Outputs:
    shape, weights = _normalized_shape(node, x), [scale, bias] if bias else [scale]
    if _fits(x, shape, weights):
        y = node.call("F.layer_norm", x, scale.shape, *weights, **_eps(node))
    else:
        y = Code(f"{node.call('F.layer_norm', x, _trailing(node, x), **_eps(node))} * {scale}")
        y = Code(f"{y} + {bias}") if bias else y
    if node.outputs == 1:
        return y
    stash = torch.bfloat16 if node.get("stash_type") == 16 else torch.float32
    statistics = node.call(layer_statistics, x, node.get("axis", -1), _epsilon(node), stash)
    return y, *node.unpack(statistics, 2)


def layer_statistics(
    x: torch.Tensor, axis: int, eps: float, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the inverse standard deviation over the axes from `axis` on."""
    axes = list(range(x.ndim))[axis:]
    var, mean = torch.var_mean(x.to(dtype), axes, correction=0, keepdim=True)
    return mean, (var + eps).rsqrt()


@operator("RMSNormalization", since=23)
@operator("SimplifiedLayerNormalization", since=1)
def rms_norm(node: OpNode, x: Symbol, scale: Symbol) -> str:
    if _fits(x, _normalized_shape(node, x), [scale]):
        return node.call("F.rms_norm", x, scale.shape, scale, eps=_epsilon(node))
    y = node.call("F.rms_norm", x, _trailing(node, x), eps=_epsilon(node))
    return f"{y} * {scale}" if x.dtype == scale.dtype else f"{y}.to({scale}.dtype) * {scale}"


def _epsilon(node: OpNode) -> float:
    return float(node.get("epsilon", 1e-5))


def _eps(node: OpNode) -> dict[str, object]:
    return non_default(eps=(_epsilon(node), 1e-5))


def _trailing(node: OpNode, x: Symbol) -> Code:
    return Code(f"{x}.shape[{int(node.get('axis', -1))}:]")


def _normalized_shape(node: OpNode, x: Symbol) -> tuple[int | None, ...] | None:
    axis = int(node.get("axis", -1))
    return x.shape[axis:] if x.shape else (None,) * -axis or None


def _fits(x: Symbol, shape: tuple[int | None, ...] | None, weights: list[Symbol]) -> bool:
    """Whether the weights have just the normalized shape. ONNX broadcasts them; torch does not."""
    return all(
        shape
        and weight.shape
        and len(weight.shape) == len(shape)
        and x.dtype in (None, weight.dtype)
        and all(
            own and (own > 1 or size == 1) for own, size in zip(weight.shape, shape, strict=True)
        )
        for weight in weights
    )


@operator("InstanceNormalization")
def instance_norm(node: OpNode, x: Symbol, scale: Symbol, bias: Symbol) -> str:
    if x.shape and set(x.shape[2:]) == {1}:  # torch refuses to normalize a single element
        return node.call("torch.group_norm", x, Code(f"{x}.shape[1]"), scale, bias, **_eps(node))
    return node.call("F.instance_norm", x, weight=scale, bias=bias, **_eps(node))


@operator("GroupNormalization", since=18)
def group_norm(node: OpNode, x: Symbol, scale: Symbol, bias: Symbol) -> str:
    groups = int(node["num_groups"])
    per_group = f".repeat_interleave({x}.shape[1] // {groups})" if node.opset < 21 else ""
    weights = Code(f"{scale}{per_group}"), Code(f"{bias}{per_group}")
    return node.call("F.group_norm", x, groups, *weights, **_eps(node))


@operator("LpNormalization")
def lp_norm(node: OpNode, x: Symbol) -> str:
    # The floor on the norm is there only so that zeros stay zeros.
    floor = Code(f"torch.finfo({x}.dtype).tiny")
    return node.call("F.normalize", x, p=node["p"], dim=node["axis"], eps=floor)


@operator("LRN")
def local_response_norm(node: OpNode, x: Symbol) -> str:
    size, options = node["size"], {"alpha": node["alpha"], "beta": node["beta"], "k": node["bias"]}
    if size % 2 and x.dtype in (torch.float32, torch.float64):
        return node.call("F.local_response_norm", x, size, **options)
    return node.call(normalize_locally, x, size, **options)


def normalize_locally(x: torch.Tensor, size: int, **options: float) -> torch.Tensor:
    """Local response norm in any dtype. An even window reaches further up the channels."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return F.local_response_norm(wide.flip(1), size, **options).flip(1).to(x.dtype)


@operator("Dropout")
def dropout(
    node: OpNode, x: Symbol, ratio: Symbol | None = None, training: Symbol | None = None
) -> _Outputs:
    if training is None or training.const in (False, [False]):
        return x, f"torch.ones_like({x}{', dtype=torch.bool' * (node.opset >= 10)})"
    arguments = x, ratio.item() if ratio else 0.5, training.item()
    if node.outputs == 1:
        return node.call("F.dropout", *arguments)
    return node.unpack(node.call(dropout_with_mask, *arguments), 2)


def dropout_with_mask(
    x: torch.Tensor, ratio: float, training: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Dropout, and which elements it kept."""
    factors = F.dropout(torch.ones_like(x), ratio, training)
    return x * factors, factors != 0

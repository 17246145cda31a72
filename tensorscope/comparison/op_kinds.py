"""What sort of thing an op does, under one name for PyTorch and ONNX."""

import functools
import re
from collections.abc import Iterable

from tensorscope.comparison.outline import Operation
from tensorscope.record.op_traits import (
    CASTS,
    CONCATENATIONS,
    PERMUTATIONS,
    REARRANGING,
    RESHAPES,
    SLICES,
    SPLITS,
)

_SYNONYMS: dict[str, Iterable[str]] = {
    "linear": ("gemm", "addmm", "fusedgemm"),
    "matmul": ("bmm", "mm", "fusedmatmul"),
    "conv": ("fusedconv",),
    "reshape": RESHAPES,
    "transpose": PERMUTATIONS,
    "cast": (*CASTS, "castlike"),
    "concat": CONCATENATIONS,
    "avgpool": ("averagepool", "adaptiveavgpool", "globalaveragepool"),
    "slice": (*SLICES, "getitem"),
    "split": SPLITS,
    "clip": ("clamp",),
    "quantize": (
        *(f"{x}quantize_per_{y}" for x in ("", "de") for y in ("tensor", "channel")),
        *(f"fake_quantize_per_{x}_affine" for x in ("tensor", "channel")),
        *("dequantize", "fused_moving_avg_obs_fake_quant"),
    ),
}
_FAMILY = {x.lower().replace("_", ""): family for family, names in _SYNONYMS.items() for x in names}
_MOVING = {"reshape", "transpose", "cast", "slice", "split", "expand", "identity", "shape"}
_MOVING |= {"quantize"}  # the other side has no such op


@functools.lru_cache(maxsize=1024)
def family(name: str) -> str:
    """`conv2d` and `Conv` are "conv"; `layer_norm` and `LayerNormalization` are "layernorm"."""
    layer = re.sub(
        r"^quantized_|(?<!leaky)_relu(?=_d|$)|_dynamic|_fp16$", "", name
    )  # torch's kernels
    plain = re.sub(r"^reduce|[123]d$|alization$", "", layer.lower().replace("_", ""))
    return _FAMILY.get(plain, plain)


def only_moves(operation: Operation) -> bool:
    """Whether it passes elements on without arithmetic, as exporters feel free to leave out."""
    kind = family(operation.name)
    if kind == "dropout":
        return not (operation.attributes.get("training") and operation.attributes.get("p"))
    return kind in _MOVING or operation.name in REARRANGING


def computes(operation: Operation) -> bool:
    floating = any(activation.dtype.is_floating_point for activation in operation.outputs)
    return floating and not only_moves(operation)


def is_training(operation: Operation) -> bool:
    """Whether it does something that it would not in eval mode."""
    attributes = operation.attributes
    if operation.name in ("scaled_dot_product_attention", "multi_head_attention_forward"):
        return bool(attributes.get("dropout_p") and attributes.get("training", True))
    return bool(attributes.get("training") or attributes.get("training_mode")) and computes(
        operation
    )


def norm_after(operation: Operation) -> Operation | None:
    """The batch norm that could be folded into this layer's weights."""
    if family(operation.name) not in ("conv", "convtranspose", "linear") or not operation.outputs:
        return None
    consumers = operation.outputs[0].consumers
    return consumers[0] if len(consumers) == 1 and is_batch_norm(consumers[0]) else None


def is_batch_norm(operation: Operation) -> bool:
    return family(operation.name) == "batchnorm"

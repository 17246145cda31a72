"""The FLOPs of each aten op: 2 for each multiply-add of a matrix product, convolution or attention.

Torch's own formulas serve where it has one that is right, and so do those that users register
with it. Each formula here takes the op's result and then its arguments.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from tensorscope.torch_compat.aten_ops import qualified_name

Formula = Callable[..., int | None]

_FORMULAS: dict[str, Formula] = {}

# Torch's own ops do no such arithmetic unless their names say so. Anyone else's may.
_TORCHS = ("aten", "prim", "prims", "profiler", "quantized", "c10d", "_c10d_functional")
_ARITHMETIC = re.compile(
    r"mm(?:_|$)|matmul|conv(?!ert)|attention|rnn|lstm|gru|(?:^|_)linear(?:_|$)|_fft_"
    r"|[cp]dist|euclidean_dist|cholesky|(?<!re)solve|qr(?:_|f|$)"
    r"|linalg_(?:det|slogdet|eig|svd|inv|pinv|lu|ldl|lstsq|matrix_exp|householder)"
)
_NO_ARITHMETIC = re.compile("_fused_.*_cell|flatten_weight|reorder|pack$|prepack|_search")


def flops_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int | None:
    """None if the op does such arithmetic, or may, and there is no formula for it."""
    name = qualified_name(op)
    if formula := _FORMULAS.get(name):
        return formula(result, *args)
    if op in flop_registry:
        return int(flop_registry[op](*args, **kwargs, out_val=result))
    return None if may_multiply_matrices(name) else 0


@functools.cache
def may_multiply_matrices(qualified: str) -> bool:
    namespace, _, name = qualified.partition("::")
    if namespace not in _TORCHS:
        return True
    return bool(_ARITHMETIC.search(name)) and not _NO_ARITHMETIC.search(name)


def _formula(names: str, namespace: str = "aten") -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        _FORMULAS.update((f"{namespace}::{name}", formula) for name in names.split())
        return formula

    return register


@_formula("mm bmm mv dot vdot matmul _int_mm")
def _product(result: Tensor, left: Tensor, right: Tensor, *_: Any) -> int | None:
    if left.is_nested:
        return sum(2 * x.numel() * y.size(-1) for x, y in zip(result, left, strict=True))
    if right.layout is not torch.strided:
        is_dense = left.layout is torch.strided
        return 2 * _stored(right) * left.size(-2) if is_dense else None
    return 2 * _stored(left) * (right.size(-1) if right.ndim > 1 else 1)


@_formula("addmm addmm_ baddbmm baddbmm_ addbmm addbmm_ addmv addmv_")
@_formula("_addmm_activation _sparse_addmm")
def _added_product(result: Tensor, bias: Tensor, left: Tensor, right: Tensor, *_: Any) -> Any:
    return _product(result, left, right)


@_formula("linear mkldnn_linear _weight_int8pack_mm _weight_int4pack_mm")
@_formula("_weight_int4pack_mm_for_cpu")
@_formula("linear linear_relu linear_dynamic linear_relu_dynamic linear_dynamic_fp16", "quantized")
def _linear(result: Tensor, x: Tensor, *_: Any) -> int:
    return 2 * result.numel() * x.size(-1)


@_formula("_grouped_mm")
def _grouped(result: Tensor, left: Tensor, right: Tensor, *_: Any) -> int:
    if left.ndim == 3 and right.ndim == 2:  # each matrix meets only its own group's columns
        return 2 * left.size(1) * right.numel()
    return 2 * left.numel() * right.size(-1)


@_formula("_trilinear")
def _trilinear(result: Tensor, *args: Any) -> int:
    """`F.bilinear` and its gradients: one multiply-add for each combination of the indices."""
    shapes = [list(x.shape) for x in args[:3]]
    for shape, axes in zip(shapes, args[3:6], strict=True):
        for axis in sorted(axes):
            shape.insert(axis, 1)
    return 2 * math.prod(map(max, *shapes))


@_formula("conv1d conv2d conv3d conv1d_relu conv2d_relu conv3d_relu", "quantized")
def _quantized_convolution(result: Tensor, x: Tensor, packed: Any, *_: Any) -> int:
    return 2 * result.numel() * math.prod(packed.unpack()[0].shape[1:])


@_formula("convolution_backward")
def _convolution_backward(
    result: Any, gradient: Tensor, x: Tensor, weight: Tensor, *args: Any
) -> int:
    """Torch's formula overlooks the groups in the weight's gradient."""
    is_transposed, wanted = args[4], args[7]
    forward = 2 * (x if is_transposed else gradient).numel() * math.prod(weight.shape[1:])
    return forward * int(sum(wanted[:2]))


_ATTENTIONS = [
    f"_scaled_dot_product_{kernel}"
    for kernel in (
        *("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"),
        *("fused_attention_overrideable", "attention_math_for_mps"),
    )
]


@_formula(" ".join(_ATTENTIONS))
@_formula("flex_attention", "higher_order")
def _attention(result: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> int:
    if query.is_nested:
        return sum(_attention(None, *x) or 0 for x in zip(query, key, value, strict=True))
    return 2 * math.prod(query.shape[:-1]) * key.size(-2) * (query.size(-1) + value.size(-1))


@_formula(" ".join(f"{name}_backward" for name in _ATTENTIONS))
def _attention_backward(result: Any, gradient: Tensor, *args: Any) -> int:
    """As much as the unfused one. Torch also counts the scores that its kernels compute again."""
    return 2 * (_attention(None, *args) or 0)


@_formula("_native_multi_head_attention")
def _multi_head_attention(result: Any, query: Tensor, key: Tensor, *_: Any) -> int:
    width = query.size(-1)
    pairs = zip(_lengths(query), _lengths(key), strict=True)
    return sum(4 * width * (width * (queries + keys) + queries * keys) for queries, keys in pairs)


@_formula("_transformer_encoder_layer_fwd")
def _encoder_layer(result: Tensor, x: Tensor, *args: Any) -> int:
    feed_forward: int = args[13].numel() + args[15].numel()
    return (_multi_head_attention(None, x, x) or 0) + 2 * sum(_lengths(x)) * feed_forward


@_formula("mkldnn_rnn_layer")
def _recurrent_layer(result: Any, x: Tensor, to_input: Tensor, to_state: Tensor, *_: Any) -> int:
    return 2 * math.prod(x.shape[:-1]) * (to_input.numel() + to_state.numel())


@_formula("mkldnn_rnn_layer_backward")
def _recurrent_layer_backward(result: Any, *args: Any) -> int:
    return 2 * (_recurrent_layer(None, *args) or 0)


@_formula("_cudnn_rnn miopen_rnn")
def _recurrent(result: Any, x: Tensor, weights: Sequence[Tensor], *_: Any) -> int:
    return 2 * math.prod(x.shape[:-1]) * sum(w.numel() for w in weights if w.ndim == 2)


@_formula("_cudnn_rnn_backward miopen_rnn_backward")
def _recurrent_backward(result: Any, *args: Any) -> int:
    wants_weights: bool = args[-1][3]
    return (1 + wants_weights) * (_recurrent(None, *args) or 0)


def _lengths(sequences: Tensor) -> list[int]:
    if sequences.is_nested:
        return [x.size(0) for x in sequences.unbind()]
    return [sequences.size(1)] * sequences.size(0)


def _stored(tensor: Tensor) -> int:
    if tensor.layout is torch.strided or tensor.is_mkldnn:
        return tensor.numel()
    return (tensor.coalesce() if tensor.is_sparse else tensor).values().numel()

"""What a PyTorch run quantises: torch's quantised modules, fake quantisation and torchao."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tensorscope.comparison.backends.record_outline import RecordOutline
from tensorscope.comparison.metrics.distance import on_cpu
from tensorscope.comparison.outline import Operation, Rounding, UsedWeight
from tensorscope.record.notation import dtype_text
from tensorscope.record.steps import Step, Value
from tensorscope.torch_compat.internals import no_torch_function
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.quantised_weights import is_packed, stored_codes, unpacked

_DYNAMIC = Rounding("input", "uint8", 8)
_FAKE = ("fake_quantize_", "fused_moving_avg_obs_fake_quant", "dequantize_per_")


class QuantisedOps:
    """Notes the quantised weights and results of a run, and then marks its outline with them."""

    def __init__(self) -> None:
        self._packed: dict[int, Any] = {}  # by step
        self._grids: dict[Value, Rounding] = {}

    def see_arguments(self, step: Step, arguments: Arguments) -> None:
        for argument in arguments[0]:
            first = argument[0] if isinstance(argument, list) and argument else argument
            if is_packed(first):
                self._packed[step.index] = first

    def see_result(self, value: Value, tensor: torch.Tensor) -> None:
        with no_torch_function():
            if tensor.is_quantized:
                self._grids[value] = _grid(tensor)

    def mark(self, outline: RecordOutline) -> None:
        grids = {outline.activation(value): x for value, x in self._grids.items()}
        for activation, grid in grids.items():
            activation.writable &= grid.is_per_tensor
            activation.dtype = torch.float32  # which is what its codes stand for
        subclasses = functools.cache(_dequantise_subclass)
        for operation in outline.run.operations:
            roundings = [x for weight in operation.weights for x in subclasses(weight)]
            if operation.index in self._packed:
                roundings += _unpack(operation, self._packed[operation.index])
            given = [grids[x] for x in operation.inputs if x in grids]
            roundings += [
                grids[x] for x in operation.outputs if x in grids and grids[x] not in given
            ]
            if operation.name.startswith(_FAKE):
                roundings.append(Rounding("output", "int8", 8))
            operation.roundings = [
                replace(x, tensor=next(iter(operation.inputs), None)) if x.role == "input" else x
                for x in roundings
            ]


def _grid(tensor: torch.Tensor) -> Rounding:
    limits, name = torch.iinfo(tensor.dtype), dtype_text(tensor.dtype).removeprefix("q")
    rounding = Rounding("output", name, limits.bits)
    if tensor.qscheme() != torch.per_tensor_affine:
        return replace(
            rounding, step=float(tensor.q_per_channel_scales().max()), is_per_tensor=False
        )
    step, origin = tensor.q_scale(), tensor.q_zero_point()
    low, high = ((x - origin) * step for x in (limits.min, limits.max))
    return replace(rounding, step=step, low=low, high=high)


def _unpack(operation: Operation, packed: Any) -> list[Rounding]:
    """Gives the op the weights that it reads in packed form."""
    is_half, bits = operation.name.endswith("fp16"), 4 if "4bit" in operation.name else 8
    rounding = Rounding("weight", *(("float16", 16) if is_half else (f"int{bits}", bits)))
    for position, tensor in enumerate(unpacked(packed)):
        name = f"{operation.call.path}.{('weight', 'bias')[position]}".removeprefix(".")
        read = functools.partial(_read_packed, packed, position)
        operation.weights.append(
            weight := UsedWeight(name, tuple(tensor.shape), torch.float32, read)
        )
        if position == 0:
            grid = _grid(tensor) if tensor.is_quantized else rounding
            rounding, weight.step = replace(grid, role="weight", tensor=weight), grid.step
    is_dynamic = "dynamic" in operation.name or operation.name.startswith("quantized_")
    return [rounding, _DYNAMIC] if is_dynamic and not is_half else [rounding]


def _read_packed(packed: Any, position: int) -> torch.Tensor:
    return on_cpu(unpacked(packed)[position])


def _dequantise_subclass(weight: UsedWeight) -> list[Rounding]:
    """If it is one of torchao's, it is read as plain floats from now on."""
    tensor: Any = weight.read()
    if (codes := stored_codes(tensor)) is None:
        return []
    bits = max(8 * codes.nbytes // max(tensor.numel(), 1), 1)
    name = dtype_text(codes.dtype) if bits == 8 * codes.itemsize else f"int{bits}"
    if target := getattr(tensor, "target_dtype", None):  # fewer bits, kept one to a byte
        name = dtype_text(target)
        bits = int("".join(filter(str.isdecimal, name)))
    scale = getattr(tensor, "scale", None)
    has_step = isinstance(scale, torch.Tensor) and not codes.is_floating_point()
    is_single = isinstance(scale, torch.Tensor) and scale.numel() == 1
    weight.step = float(tensor.scale.max()) if has_step else math.nan
    weight.read = _dequantiser(tensor)
    rounding = Rounding("weight", name, bits, weight, weight.step, is_per_tensor=is_single)
    if getattr(tensor, "act_quant_kwargs", None) or getattr(
        tensor, "activation_quantization", None
    ):
        return [rounding, Rounding("input", name if bits == 8 else "int8", 8, is_per_tensor=False)]
    return [rounding]


def _dequantiser(tensor: Any) -> Callable[[], torch.Tensor]:
    """A format that only its kernels can read gives NaN, which is never compared."""

    def read() -> torch.Tensor:
        try:
            floats: torch.Tensor = tensor.dequantize()
        except NotImplementedError:
            return torch.full((), math.nan).expand(tensor.shape)
        return floats

    return read

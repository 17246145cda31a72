"""What a PyTorch run quantises: torch's quantised modules, fake quantisation and torchao."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tensorscope.comparison.backends.record_outline import RecordOutline
from tensorscope.comparison.metrics.distance import on_cpu
from tensorscope.comparison.op_kinds import family
from tensorscope.comparison.outline import Operation, Rounding, RunOutline, UsedWeight
from tensorscope.record.notation import dtype_text
from tensorscope.record.steps import Step, Value
from tensorscope.torch_compat.internals import no_torch_function
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.quantised_weights import is_packed, stored_codes, unpacked

_DYNAMIC = Rounding("input", "uint8", 8)
# Ops that round floats or give plain integers their meaning: where their scale, with the zero point
# next, and their least code, with the largest next, are among the arguments.
_SIMULATING = {
    "dequantize_per_tensor": (1, 3),
    "dequantize_per_channel": (1, 4),
    "fake_quantize_per_tensor_affine": (1, 3),
    "fake_quantize_per_channel_affine": (1, 4),
    "fused_moving_avg_obs_fake_quant": (5, 8),
}


class QuantisedOps:
    """Notes the quantised weights and results of a run, and then marks its outline with them."""

    def __init__(self) -> None:
        self._packed: dict[int, Any] = {}  # by step
        self._simulated: dict[int, Rounding] = {}
        self._weights: dict[int, torch.Tensor] = {}  # what a step made of a stored tensor
        self._grids: dict[Value, Rounding] = {}

    def see_step(self, step: Step, arguments: Arguments, result: Any) -> None:
        args = arguments[0]
        for argument in args:
            first = argument[0] if isinstance(argument, list) and argument else argument
            if is_packed(first):
                self._packed[step.index] = first
        if family(step.op) != "quantize" or not step.operands:
            return
        source = step.operands[0]
        if source.step in self._weights or (source.step is None and source.origin != "input"):
            self._weights[step.index] = result
        scale, least = _SIMULATING.get(step.op, (0, len(args)))
        with no_torch_function():
            is_on = step.op != "fused_moving_avg_obs_fake_quant" or bool(args[2])
            if len(args) > least + 1 and is_on:
                self._simulated[step.index] = _rounding(*args[scale:][:2], *args[least:][:2])

    def see_result(self, value: Value, tensor: torch.Tensor) -> None:
        with no_torch_function():
            if tensor.is_quantized:
                self._grids[value] = _grid(tensor)

    def mark(self, outline: RecordOutline) -> None:
        grids = {outline.activation(value): x for value, x in self._grids.items()}
        for activation, grid in grids.items():
            activation.dtype = torch.float32  # which is what its codes stand for
            activation.writable &= grid.is_per_tensor
        subclasses = functools.cache(_dequantise_subclass)
        for operation in outline.run.operations:
            roundings = [x for weight in operation.weights for x in subclasses(weight)]
            if operation.index in self._packed:
                roundings += _unpack(operation, self._packed[operation.index])
            # A layer rounds anew even to its input's scale, as when none was ever calibrated.
            inputs = () if operation.index in self._packed else operation.inputs
            given = [grids[x] for x in inputs if x in grids]
            roundings += [y for x in operation.outputs if (y := grids.get(x)) and y not in given]
            if operation.index in self._simulated:
                roundings.append(self._simulated[operation.index])
            operation.roundings = [_with_input(x, operation) for x in roundings]
        for operation in outline.run.operations:
            if operation.index in self._weights and operation.outputs:
                _make_weight(operation, self._weights[operation.index])


def mark_by_names(run: RunOutline) -> None:
    """A trace has no weights or scales, but the names of its ops and its dtypes tell of int8."""
    for operation in run.operations:
        codes = [x for x in operation.outputs if dtype_text(x.dtype).startswith("q")]
        for activation in codes:
            activation.dtype = torch.float32
        is_kernel = operation.name.endswith("_dynamic") or operation.name.startswith("quantized_")
        if codes or is_kernel or family(operation.name) == "quantize":
            operation.roundings = [Rounding("output", "int8", 8)]


def _grid(tensor: torch.Tensor) -> Rounding:
    limits = torch.iinfo(tensor.dtype)
    if tensor.qscheme() == torch.per_tensor_affine:
        return _rounding(tensor.q_scale(), tensor.q_zero_point(), limits.min, limits.max)
    return _rounding(tensor.q_per_channel_scales(), 0, limits.min, limits.max)


def _rounding(scale: Any, zero: Any, least: int, most: int) -> Rounding:
    """A range of 7 bits is int8's, reduced so that sums do not overflow."""
    bits, steps = int(most - least).bit_length(), torch.as_tensor(scale).detach()
    bits, step = 8 if bits == 7 else bits, float(steps.max())
    rounding = Rounding("output", f"{'u' * (least >= 0)}int{bits}", bits, step=step)
    if steps.numel() > 1:
        return replace(rounding, is_per_tensor=False)
    low, high = ((x - float(0 if zero is None else zero)) * step for x in (least, most))
    return replace(rounding, low=low, high=high)


def _with_input(rounding: Rounding, operation: Operation) -> Rounding:
    """An op that does nothing but round does so for the layer that reads it."""
    if not operation.inputs or (rounding.role != "input" and family(operation.name) != "quantize"):
        return rounding
    tensor = operation.inputs[0]
    if not tensor.dtype.is_floating_point and tensor.producer and tensor.producer.inputs:
        tensor = tensor.producer.inputs[0]  # what the codes were made from
    return replace(rounding, role="input", tensor=tensor)


def _make_weight(operation: Operation, tensor: torch.Tensor) -> None:
    """The ops that read a stored tensor through this one have a quantised weight."""
    result, read = operation.outputs[0], functools.partial(on_cpu, tensor)
    step = max((x.step for x in operation.roundings), default=None)
    name = operation.weights[0].name if operation.weights else ""
    weight = UsedWeight(name, result.shape, result.dtype, read, step)
    for reader in dict.fromkeys(result.consumers):
        reader.inputs = [x for x in reader.inputs if x is not result]
        reader.weights.insert(0, weight)
        reader.roundings += [replace(x, role="weight", tensor=weight) for x in operation.roundings]
    operation.weights, result.consumers = [], []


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
            grid = _grid(tensor) if tensor.is_quantized and bits == 8 else rounding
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
        except Exception:  # a subclass may do anything
            return torch.full((), math.nan).expand(tensor.shape)
        return floats

    return read

"""What a file takes as inputs, and a call's arguments checked and converted to fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from tensorscope.errors import UsageError
from tensorscope.onnx.hierarchy.structure import shape_of, type_text
from tensorscope.onnx.reader.weights import to_torch, torch_dtype
from tensorscope.record.graph import Shape
from tensorscope.record.notation import counted, dtype_text, listed, shape_text, suggestion

Sizes = Sequence[int | str | None]

_MAX_LISTED = 12
_MAX_CHANNELS = 4  # of an image


@dataclass(frozen=True)
class Input:
    """One input, as the file declares it."""

    name: str
    type: ir.TypeProtocol | None
    shape: Shape  # of a sequence, that of its members
    has_default: bool = False  # an initializer has its name

    @property
    def is_required(self) -> bool:
        return not (self.has_default or isinstance(self.type, ir.OptionalType))

    def __str__(self) -> str:
        return f"{self.name!r}: {type_text(self.type) or 'any type'} {sizes_text(self.shape)}"


def inputs_of(graph: ir.Graph) -> dict[str, Input]:
    return {
        name: Input(name, value.type, shape_of(value.shape), name in graph.initializers)
        for value in graph.inputs
        if (name := value.name)
    }


def sizes_text(shape: Shape) -> str:
    return "of any shape" if shape is None else shape_text(["?" if x is None else x for x in shape])


def bind(
    inputs: Mapping[str, Input], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments by their names in the file. Inputs with a default go only by name."""
    positional = [x for x in inputs.values() if not x.has_default]
    takes = f"The model takes {listed(map(str, positional), most=_MAX_LISTED) or 'no inputs'}."
    if len(args) > len(positional):
        raise UsageError(f"Got {counted(len(args), 'input')} by position. {takes}")
    if any(isinstance(x, Mapping) for x in args):
        raise UsageError("Got a dict as an input. Unpack it, as in scope.run(**inputs).")
    given = {x.name: argument for x, argument in zip(positional, args, strict=False)}
    for name, argument in kwargs.items():
        if name not in inputs:
            raise UsageError(f"There is no input {name!r}.{suggestion(name, inputs)} {takes}")
        if name in given:
            raise UsageError(f"The input {name!r} is given twice, by position and by name.")
        given[name] = argument
    if missing := [repr(x.name) for x in positional if x.is_required and x.name not in given]:
        names = listed(missing, most=_MAX_LISTED)
        raise UsageError(f"No value is given for {names}. {takes} See scope.example_inputs().")
    return given


def fitted(declared: Input, argument: Any, floats: torch.dtype | None) -> Any:
    """The argument as torch takes it. With `floats`, any floating dtype passes, to be cast."""
    return _fitted(repr(declared.name), declared.type, declared.shape, argument, floats)


def _fitted(
    name: str, kind: ir.TypeProtocol | None, shape: Shape, given: Any, floats: torch.dtype | None
) -> Any:
    if isinstance(kind, ir.OptionalType):
        return None if given is None else _fitted(name, kind.elem_type, shape, given, floats)
    if isinstance(kind, ir.SequenceType):
        if not isinstance(given, list | tuple):
            raise UsageError(
                f"The input {name} is a {type_text(kind)}: pass a list, not a "
                f"{type(given).__name__}."
            )
        # Files often declare the shape of one member for a sequence whose members differ.
        members = enumerate(given)
        return [_fitted(f"{name}[{i}]", kind.elem_type, None, x, floats) for i, x in members]
    dtype = torch_dtype(kind.dtype) if kind is not None and kind.dtype else None
    tensor = _as_tensor(name, given, dtype)
    will_be_cast = floats and dtype and dtype.is_floating_point and tensor.is_floating_point()
    if shape == () and tensor.shape == (1,):  # onnxruntime takes this too
        shaped = tensor.reshape(())
    elif shape is not None and (problem := _shape_mismatch(shape, tensor.shape)):
        raise UsageError(
            f"The input {name} must have the shape {sizes_text(shape)}, but has "
            f"{tuple(tensor.shape)}: {problem}"
        )
    else:
        shaped = tensor
    if dtype not in (None, tensor.dtype) and not will_be_cast:
        assert dtype is not None
        cast = f".to({dtype})" if tensor is given else f".astype({dtype_text(dtype)!r})"
        if tensor.dtype == torch.uint8 and dtype.is_floating_point:
            cast += ", and scale it as the model's training data was"
        raise UsageError(
            f"The input {name} must have the dtype {dtype_text(dtype)}, but has "
            f"{dtype_text(tensor.dtype)}. Convert it with {cast}."
        )
    return shaped


def _as_tensor(name: str, given: Any, dtype: torch.dtype | None) -> torch.Tensor:
    """Python's numbers and lists have no width of their own, so they take the declared one."""
    if isinstance(given, torch.Tensor):
        return given
    try:
        array = np.asarray(given)
        if array.dtype.kind in "OSU":
            raise TypeError
        tensor = to_torch(ir.Tensor(array.astype(array.dtype.newbyteorder("="), copy=False)))
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"The input {name} must be a tensor or an array of numbers, but this "
            f"{type(given).__name__} is neither."
        ) from None
    if dtype is None or isinstance(given, np.ndarray | np.generic):
        return tensor
    cast = tensor.to(dtype)
    return cast if dtype.is_floating_point or cast.tolist() == tensor.tolist() else tensor


def _shape_mismatch(expected: Sizes, actual: Sequence[int]) -> str:
    if len(expected) != len(actual):
        problem = f"its rank is {len(actual)}, not {len(expected)}."
        if len(expected) != len(actual) + 1:
            return problem
        if len(actual) > 2 and _fits(expected, (actual[0], 1, *actual[1:])) and expected[1] == 1:
            return f"{problem} Add a channel axis with x[:, None]."
        move = "" if _fits(expected[1:], actual) else _channel_move(expected, (1, *actual))
        return f"{problem} Add a batch axis with x[None]{move and ', then '}{move}."
    for axis, (size, found) in enumerate(zip(expected, actual, strict=True)):
        if isinstance(size, int) and size != found:
            problem = f"axis {axis} is {found}, and the file fixes it at {size}."
            if move := _channel_move(expected, actual):
                return f"{problem} It looks like the other layout: {move}."
            if len(actual) > 2 and axis == 1 and max(size, found) <= _MAX_CHANNELS:
                return f"{problem} If it is an image, convert it to {counted(size, 'channel')}."
            return f"{problem} To let it vary, export the model with that axis dynamic."
    return ""


def _channel_move(expected: Sizes, actual: Sequence[int]) -> str:
    """The advice for channels that are at the wrong end. An image may need resizing as well."""
    if len(actual) < 3:
        return ""
    first = 0 if len(actual) == 3 and expected[0] == actual[-1] != actual[0] > _MAX_CHANNELS else 1
    for source, target in ((-1, first), (first, -1)):
        moved = np.moveaxis(np.broadcast_to(False, actual), source, target).shape
        has_channels = expected[target] == actual[source] != actual[target]
        if has_channels and (
            _fits(expected, moved) or actual[source] <= _MAX_CHANNELS < actual[target]
        ):
            then = "" if _fits(expected, moved) else " and resize it"
            return f"move the channels with moveaxis(x, {source}, {target}){then}"
    return ""


def _fits(expected: Sizes, actual: Sequence[int]) -> bool:
    """Named sizes are not compared: exporters give one name to sizes that may differ."""
    pairs = zip(expected, actual, strict=True)
    return all(size == found for size, found in pairs if isinstance(size, int))

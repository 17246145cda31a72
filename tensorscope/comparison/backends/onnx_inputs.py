"""Gives an ONNX file the arguments that were written for the PyTorch model."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from tensorscope.errors import UsageError
from tensorscope.onnx.reader.weights import torch_dtype
from tensorscope.onnx.runtime.signature import Input, fitted, inputs_of
from tensorscope.record.notation import listed
from tensorscope.torch_compat.nesting import tensors_in

_NAMES_IN_ORDER = "An exporter gives out `input_names` in the order of the model's parameters."


def feeds(
    graph: ir.Graph, arguments: Sequence[tuple[str, Any]], floats: torch.dtype | None = None
) -> tuple[dict[str, torch.Tensor], list[str]]:
    """The file's inputs, and the names of the tensors that it has no use for.

    With `floats`, the floating inputs get that dtype in place of the file's.
    """
    declared = inputs_of(graph)
    given, unused = assigned(declared, arguments)
    try:
        return {name: _fitted(declared[name], x, floats) for name, x in given.items()}, unused
    except UsageError as error:
        in_order = [x for name, x in declared.items() if name in given]
        passed = [x for _, x in _flattened(arguments, declared) if _is_among(x, given.values())]
        if len(in_order) != len(passed) or not all(map(_fits, in_order, passed)):
            raise
        pairs = zip(in_order, passed, strict=True)
        names = listed(repr(x.name) for x, y in pairs if given[x.name] is not y)
        raise UsageError(
            f"{error} The arguments would fit by position, so the names {names} seem to be "
            f"swapped in the file. {_NAMES_IN_ORDER}"
        ) from None


def assigned(
    declared: Mapping[str, Input], arguments: Sequence[tuple[str, Any]]
) -> tuple[dict[str, Any], list[str]]:
    """The argument for each input, and the names of those that are left over.

    An argument goes to the input of its name. The rest go in order, flattened as exporters do.
    """
    flat = list(_flattened(arguments, declared))
    given = {name: x for name, x in flat if name in declared}
    loose = [(name, x) for name, x in flat if name not in declared]
    waiting = [x for x in declared.values() if not x.has_default and x.name not in given]
    if len(loose) > len(waiting):  # an exporter bakes numbers and flags in
        loose = [(name, x) for name, x in loose if isinstance(x, torch.Tensor)]
    if missing := waiting[len(loose) :]:
        raise UsageError(f"Too few inputs for the file: nothing is left for {listed(missing)}.")
    unused = []
    for position, wanted in enumerate(waiting):
        # An exporter drops an input that no op reads, such as one that only Python reads.
        spare = len(loose) - (len(waiting) - position)
        skipped = next((i for i in range(spare + 1) if _fits(wanted, loose[i][1])), 0)
        unused += [name for name, _ in loose[:skipped]]
        given[wanted.name], loose = loose[skipped][1], loose[skipped + 1 :]
    return given, [*unused, *(name for name, _ in loose)]


def _flattened(
    arguments: Sequence[tuple[str, Any]], declared: Collection[str]
) -> Iterator[tuple[str, Any]]:
    for name, argument in arguments:
        members = argument.items() if isinstance(argument, Mapping) else [(name, argument)]
        for key, member in members:
            is_named = key in declared and not isinstance(member, list | tuple | None)
            if is_named or isinstance(member, int | float):
                yield key, member
            else:
                yield from tensors_in(member, str(key))


def _is_among(argument: object, others: Iterable[object]) -> bool:
    return any(argument is x for x in others)


def _fits(declared: Input, argument: Any) -> bool:
    try:
        tensor = _fitted(declared, argument, None)
    except UsageError:
        return False
    return tensor.is_floating_point() == torch.as_tensor(argument).is_floating_point()


def _fitted(declared: Input, argument: Any, floats: torch.dtype | None) -> torch.Tensor:
    kind = declared.type
    if not isinstance(kind, ir.TensorType) or kind.dtype == ir.DataType.BFLOAT16:
        raise UsageError(f"A comparison cannot give onnxruntime the input {declared}.")
    dtype = torch_dtype(kind.dtype)
    dtype = floats if floats and dtype.is_floating_point else dtype
    if isinstance(argument, torch.Tensor):
        argument = argument.detach().cpu()
        cast = argument.to(dtype)
        if (dtype.is_floating_point and argument.is_floating_point()) or cast.eq(argument).all():
            argument = cast
    tensor: torch.Tensor = fitted(declared, argument, floats)
    return tensor

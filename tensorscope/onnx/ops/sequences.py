"""Sequences are Python lists, and an optional is its element or None."""

import torch

from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal


@operator("SequenceEmpty", "SequenceConstruct")
def sequence(node: OpNode, *tensors: Symbol) -> str:
    return literal(list(tensors))


@operator("SequenceAt")
def sequence_at(node: OpNode, tensors: Symbol, position: Symbol) -> str:
    return f"{tensors}[{position.item()}]"


@operator("SequenceLength")
def sequence_length(node: OpNode, tensors: Symbol) -> str:
    return f"torch.tensor(len({tensors}), device={node.device})"


@operator("SequenceInsert")
def sequence_insert(
    node: OpNode, tensors: Symbol, x: Symbol, position: Symbol | None = None
) -> str:
    return node.call(inserted, tensors, position.item(), x) if position else f"[*{tensors}, {x}]"


def inserted(tensors: list[torch.Tensor], position: int, x: torch.Tensor) -> list[torch.Tensor]:
    """A new list, with `x` at `position`."""
    if abs(position) > len(tensors):
        raise IndexError(f"A sequence of {len(tensors)} has no position {position}.")
    return [*tensors[:position], x, *tensors[position:]]


@operator("SequenceErase")
def sequence_erase(node: OpNode, tensors: Symbol, position: Symbol | None = None) -> str:
    return node.call(erased, tensors, position.item() if position else -1)


def erased(tensors: list[torch.Tensor], position: int) -> list[torch.Tensor]:
    """A new list, without the tensor at `position`."""
    rest = list(tensors)
    del rest[position]
    return rest


@operator("SplitToSequence")
def split_to_sequence(node: OpNode, x: Symbol, sizes: Symbol | None = None) -> str:
    if sizes is None and not node["keepdims"]:
        return f"list({node.call(f'{x}.unbind', node['axis'])})"
    return f"list({node.call(f'{x}.split', sizes.tolist() if sizes else 1, dim=node['axis'])})"


@operator("ConcatFromSequence")
def concat_from_sequence(node: OpNode, tensors: Symbol) -> str:
    return node.call("torch.stack" if node["new_axis"] else "torch.cat", tensors, dim=node["axis"])


@operator("Optional")
def optional(node: OpNode, x: Symbol | None = None) -> str:
    return literal(x)


@operator("OptionalHasElement")
def optional_has_element(node: OpNode, x: Symbol | None = None) -> str:
    return f"torch.tensor({f'{x} is not None' if x else False}, device={node.device})"


@operator("OptionalGetElement")
def optional_get_element(node: OpNode, x: Symbol) -> str:
    return node.call(element_of, x)


def element_of(optional: object) -> object:
    """What an optional holds."""
    if optional is None:
        raise ValueError("The optional value is empty.")
    return optional

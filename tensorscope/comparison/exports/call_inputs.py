"""The tensors and arrays among a call's arguments, by name, and the call with others in place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensorscope.torch_compat.nesting import Arguments, mapped
from tensorscope.tracing.input_names import named_inputs

_LEAVES = (torch.Tensor, np.ndarray)


@dataclass(frozen=True)
class Variant:
    """Inputs that were made up from the given ones.

    Attributes:
        text: What was changed, such as "`x` negated".
        changes: The tensors that differ from the given ones, by name.
        is_extreme: It is so far from them that rounding alone may set two models apart.
    """

    text: str
    changes: Mapping[str, torch.Tensor]
    is_extreme: bool = False


class CallInputs:
    """`names` are those of the positional arguments.

    Attributes:
        tensors: By their path in the arguments. An array is a tensor here too.
        converted: The arguments with those very tensors.
    """

    def __init__(self, arguments: Arguments, names: Sequence[str]) -> None:
        self.arguments = arguments
        self._tensor_of: dict[int, Any] = {}
        self.converted: Arguments = mapped(arguments, _LEAVES, self._converted)
        args, kwargs = self.converted
        named = [*zip(names, args, strict=True), *kwargs.items()]
        found = [x for name, argument in named for x in named_inputs(argument, name)]
        replaceable = {id(x) for x in self._tensor_of.values()}
        self._names = {id(x): name for name, x in reversed(found) if id(x) in replaceable}
        self.tensors = {
            name: x.detach() for name, x in found if self.name_of(x) == name and _is_plain(x)
        }

    def name_of(self, tensor: object) -> str | None:
        """For one of the tensors in `converted`. One that is passed twice has its first name."""
        return self._names.get(id(tensor))

    def replaced(self, changes: Mapping[str, torch.Tensor]) -> Arguments:
        """The arguments with these tensors, as arrays where they were given arrays."""

        def change(leaf: Any) -> Any:
            name = self.name_of(self._tensor_of.get(id(leaf)))
            if name is None or name not in changes:
                return leaf
            return changes[name].numpy(force=True) if type(leaf) is np.ndarray else changes[name]

        arguments: Arguments = mapped(self.arguments, _LEAVES, change)
        return arguments

    def _converted(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and (
            leaf.dtype.kind not in "biuf" or not leaf.dtype.isnative
        ):
            return leaf
        if id(leaf) not in self._tensor_of:
            is_array = isinstance(leaf, np.ndarray)
            self._tensor_of[id(leaf)] = torch.from_numpy(leaf.copy()) if is_array else leaf
        return self._tensor_of[id(leaf)]


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    is_unsigned = tensor.dtype in (torch.uint16, torch.uint32, torch.uint64)  # few ops take them
    return is_dense and not (tensor.is_quantized or tensor.is_complex() or is_unsigned)

"""Tells what the loop's own ops do to weights and gradients, where it has no optimizer do that."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch

from tensorscope.torch_compat.internals import local_part, storage_key
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.ops import Op
from tensorscope.training.events import Backward

Effect = Literal["update", "clear", "clip", "assign", "edit"]

_CLIPS = ("clamp_", "clip_", "clamp_min_", "clamp_max_")
_ASSIGNS = ("copy_", "add_", "set_data", "setitem")


class Write(NamedTuple):
    """An op's effect on these parameters: an "update" of them, or one on their gradients."""

    effect: Effect
    parameters: list[torch.Tensor]


class HandWrites:
    """Knows the storage of the leaves of the latest backward passes, and of their gradients.

    A write through `.data` has a tensor of its own, and only the storage tells whose it is.
    """

    def __init__(self) -> None:
        self._leaves: dict[int, torch.Tensor] = {}
        self._owners: dict[int, list[tuple[torch.Tensor, bool]]] | None = None

    def add(self, backward: Backward, leaves: Iterable[torch.Tensor]) -> None:
        self._leaves |= {id(x): x for x in leaves if id(x) in backward.parameter_ids}
        self._owners = None

    def forget(self, parameters: Iterable[torch.Tensor] | None = None) -> None:
        """Let go of these, or of all."""
        for parameter in parameters or ():
            self._leaves.pop(id(parameter), None)
        self._leaves, self._owners = {} if parameters is None else self._leaves, None

    def of(self, op: Op, arguments: Arguments) -> Write | None:
        args, kwargs = arguments
        if op.name == "set_grad":
            if args[1] is not None and args[1] is args[0].grad:  # the end of `p.grad /= n`
                return None
            self._owners = None
            return Write("clear" if args[1] is None else "assign", [args[0]])
        if not self._leaves or op.name == "detach_":
            return None
        owners = self._index()
        targets = op.written(args, kwargs)
        found = [x for tensor in targets for x in owners.get(storage_key(local_part(tensor)), ())]
        if op.name == "set_data":
            self._owners = None
        if weights := [x for x, is_gradient in found if not is_gradient]:
            return Write("update", weights)
        return Write(_effect_on_gradient(op, args), [x for x, _ in found]) if found else None

    def _index(self) -> dict[int, list[tuple[torch.Tensor, bool]]]:
        if self._owners is None:
            self._owners = {}
            for leaf in self._leaves.values():
                for tensor in (leaf, leaf.grad):
                    if tensor is not None:
                        key = storage_key(local_part(tensor))
                        self._owners.setdefault(key, []).append((leaf, tensor is not leaf))
        return self._owners


def _effect_on_gradient(op: Op, args: tuple[Any, ...]) -> Effect:
    name = op.name.removeprefix("_foreach_")
    by_zero = len(args) > 1 and type(args[-1]) in (int, float) and args[-1] == 0
    is_whole = name != "setitem" or args[1] is ... or args[1] == slice(None) if by_zero else False
    if name == "zero_" or (is_whole and name in ("fill_", "mul_", "setitem")):
        return "clear"
    return "clip" if name in _CLIPS else "assign" if name in _ASSIGNS else "edit"

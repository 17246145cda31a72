"""The arguments of nearly every call are tensors and constants, at most in built-in containers.

Those can be held for a replay several times faster than arguments of any kind.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tensorscope.replay.object_kinds import ATOMS
from tensorscope.torch_compat.nesting import Arguments

_CONSTANTS = ATOMS | {torch.Size, torch.layout, torch.memory_format, type(...), range}
_CONTAINERS = frozenset({tuple, list, dict})
_DEEPEST, _LONGEST = 4, 4096


def plain_tensors(arguments: Arguments) -> list[torch.Tensor] | None:
    """The tensors among the arguments, or None if there is any other object."""
    found: list[torch.Tensor] = []
    args, kwargs = arguments
    if not _collect(args, found, _DEEPEST):
        return None
    return found if _are_constants(kwargs) or _collect(kwargs.values(), found, _DEEPEST) else None


def with_stand_ins(arguments: Arguments, stand_ins: Mapping[int, object]) -> Arguments:
    """Plain arguments in new containers, with the stand-in that each tensor's id has."""
    args, kwargs = arguments
    return _copied(args, stand_ins), kwargs.copy() if _are_constants(kwargs) else _copied(
        kwargs, stand_ins
    )


def _are_constants(kwargs: dict[str, Any]) -> bool:
    return not kwargs or _CONSTANTS.issuperset(map(type, kwargs.values()))


def _collect(items: Iterable[Any], found: list[torch.Tensor], depth: int) -> bool:
    for item in items:
        kind = type(item)
        if kind in _CONSTANTS:
            continue
        if issubclass(kind, torch.Tensor):
            found.append(item)
        elif kind is slice:
            if not ATOMS.issuperset(map(type, (item.start, item.stop, item.step))):
                return False
        else:
            fits = kind in _CONTAINERS and depth and len(item) <= _LONGEST
            if not (fits and _collect(item.values() if kind is dict else item, found, depth - 1)):
                return False
    return True


def _copied(container: Any, stand_ins: Mapping[int, object]) -> Any:
    kind = type(container)
    members = [
        _copied(x, stand_ins) if type(x) in _CONTAINERS else stand_ins.get(id(x), x)
        for x in (container.values() if kind is dict else container)
    ]
    return dict(zip(container, members, strict=True)) if kind is dict else kind(members)

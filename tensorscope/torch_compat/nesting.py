"""Finds and swaps the tensors inside arguments and outputs of any structure.

A pytree would do for containers, but a KV cache or a distribution is an ordinary object, and a
replay has to reach the tensors in those too.
"""

import contextlib
import copy
import dataclasses
import enum
import logging
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_DEEPEST_OBJECT = 4  # an argument can lead to the whole program, if followed far enough
_DEEPEST_NESTING = 100  # what lies deeper in a parse tree is not copied, or the stack would end
_ATOMS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.Size})
_SEQUENCES, _INDEXED = (tuple, list), (tuple, list, dict)
_NOT_DATA = (ModuleType, enum.Enum, logging.Logger, torch.Tensor)
_CODE = (type, FunctionType, MethodType, torch.nn.Module)


def tensors_in(
    structure: Any, path: str = "", objects: bool = True, thorough: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor with its path, such as `batch['ids']` or `cache.layers[0].keys`.

    With `thorough` it also looks into the objects that `mapped` would not copy.
    """
    pending, seen = [(structure, path, _DEEPEST_OBJECT if objects else 0)], set()
    while pending:  # a parse tree can be nested deeper than the stack allows
        item, path, depth = pending.pop()
        if isinstance(item, torch.Tensor):
            yield path, item
            continue
        members, depth = _members(item, depth)
        if members is None and thorough and depth:
            members, depth = _attributes(item), depth - 1
        if members is not None and id(item) not in seen:
            seen.add(id(item))
            indexed = isinstance(item, _INDEXED)
            pending += [
                (member, f"{path}[{key!r}]" if indexed else f"{path}.{key}", depth)
                for key, member in members
                if type(member) not in _ATOMS
            ][::-1]


def main_tensors(structure: Any) -> list[torch.Tensor]:
    """The tensors that a hook means: those in containers or, failing that, those in objects."""
    if isinstance(structure, torch.Tensor):
        return [structure]
    found = list(tensors_in(structure, objects=False)) or tensors_in(structure)
    return [tensor for _, tensor in found]


def first_tensor(structure: Any) -> torch.Tensor | None:
    if type(structure) is tuple and structure and isinstance(structure[0], torch.Tensor):
        return structure[0]
    return next(iter(main_tensors(structure)), None)


def with_main_tensor(structure: Any, position: int, tensor: torch.Tensor) -> Any:
    """The structure with one of its `main_tensors` replaced."""
    places = iter(range(-position, len(main_tensors(structure))))
    return mapped(
        structure,
        torch.Tensor,
        lambda old: old if next(places) else tensor,
        objects=not any(tensors_in(structure, objects=False)),
    )


def mapped(
    structure: Any,
    leaf: type | tuple[type, ...],
    change: Callable[[Any], Any],
    objects: bool = True,
    copy_all: bool = False,
) -> Any:
    """Apply `change` to each leaf. Only what holds a changed leaf is copied, unless `copy_all`."""
    return _Mapper(leaf, change, copy_all).visit(structure, _DEEPEST_OBJECT if objects else 0)


@dataclasses.dataclass
class _Mapper:
    """A class, because a recursive closure is a cycle that would keep the tensors alive."""

    leaf: type | tuple[type, ...]
    change: Callable[[Any], Any]
    copy_all: bool
    done: dict[int, Any] = dataclasses.field(default_factory=dict)

    def visit(self, item: Any, depth: int, level: int = 0) -> Any:
        if isinstance(item, self.leaf):
            return self.change(item)
        members, depth = _members(item, depth)
        if members is None or level > _DEEPEST_NESTING:
            return item
        if id(item) not in self.done:
            self.done[id(item)] = item  # a cycle leads back to the original
            changes = {}
            for key, old in members:
                if (now := self.visit(old, depth, level + 1)) is not old:
                    changes[key] = now
            if changes or self.copy_all:
                self.done[id(item)] = _rebuilt(item, changes)
        return self.done[id(item)]


def _members(item: Any, depth: int) -> tuple[Iterable[tuple[Any, Any]] | None, int]:
    """What is inside, or None for a leaf; and how many more objects may be entered below."""
    if type(item) in _ATOMS:
        return None, depth
    if isinstance(item, _SEQUENCES):
        return enumerate(item), depth
    if isinstance(item, dict):
        return item.items(), depth
    if isinstance(item, slice):
        return enumerate((item.start, item.stop, item.step)), depth
    if callable(item) or isinstance(item, _NOT_DATA) or hasattr(type(item), "__del__"):
        return None, depth
    # Asked of the type, since an instance's `__getattr__` may do anything.
    is_dataclass, has_dict = dataclasses.is_dataclass(type(item)), type(item).__dictoffset__
    if is_dataclass and not has_dict:
        return [(f.name, getattr(item, f.name, None)) for f in dataclasses.fields(item)], depth
    if has_dict and (depth or is_dataclass):
        return vars(item).items(), max(depth - 1, 0)
    return None, depth


def _attributes(item: Any) -> Iterable[tuple[str, Any]] | None:
    """Those of an object that has slots, or is callable as torch_geometric's `Data` is."""
    if type(item) in _ATOMS or isinstance(item, (*_NOT_DATA, *_CODE)):
        return None
    found = dict(vars(item)) if type(item).__dictoffset__ else {}
    for kind in (x for x in type(item).__mro__ if "__slots__" in vars(x)):
        for name, slot in vars(kind).items():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # it was never set
                    found[name] = slot.__get__(item)
    return found.items()


def _rebuilt(item: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(item, slice):
        return slice(*(changes.get(i, x) for i, x in enumerate((item.start, item.stop, item.step))))
    if isinstance(item, tuple):
        items = [changes.get(index, old) for index, old in enumerate(item)]
        return getattr(item, "_make", type(item))(items)
    twin = item.copy() if type(item) in _INDEXED else copy.copy(item)
    for key, member in changes.items():
        if isinstance(item, _INDEXED):
            twin[key] = member
        else:
            object.__setattr__(twin, key, member)  # frozen dataclasses too
    return twin

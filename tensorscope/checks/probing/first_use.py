"""Keeps a probe from using up what an isolation cannot put back: iterators and lazy modules."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from tensorscope.errors import Refused
from tensorscope.replay.containers import swap
from tensorscope.replay.isolation import Isolation
from tensorscope.replay.object_kinds import Kind
from tensorscope.replay.state import FOR_A_RERUN, State
from tensorscope.torch_compat.internals import no_torch_function
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.undo import UndoStack


class IteratorRefused(Refused):
    """The model used an iterator that cannot be copied. The message is a clause."""


def protect_from_first_use(
    model: Callable[..., Any], arguments: Arguments, undo: UndoStack
) -> tuple[Arguments, list["IteratorCopy"]]:
    """Until `undo` closes, each iterator has a stand-in. Then lazy modules are lazy again.

    Returns:
        The arguments, in which there are stand-ins too; and the stand-ins, for `ProbeIsolation`.
    """
    state, args, kwargs = State(FOR_A_RERUN, lambda x, _: x), list(arguments[0]), dict(arguments[1])
    with no_torch_function():
        state.include(model, args, kwargs)
        for module in state.modules:
            if isinstance(module, LazyModuleMixin):
                _keep_lazy(module, undo)
    copies: dict[int, IteratorCopy] = {}
    for container, key, iterator, kind in state.resources:
        if kind is Kind.ITERATOR and container is not None:
            stand_in = copies.setdefault(id(iterator), IteratorCopy(iterator, key))
            undo.callback(swap, container, key, stand_in, iterator)
            swap(container, key, iterator, stand_in)
    return (tuple(args), kwargs), list(copies.values())


class IteratorCopy:
    """Stands for an iterator, and copies it when it is first used. Most are never used."""

    def __init__(self, iterator: Iterator[Any], key: object) -> None:
        self._iterator = iterator
        self._name = type(iterator).__name__ + (f" `{key}`" if isinstance(key, str) else "")
        self._copy: Iterator[Any] | None = None
        self._was_used = False

    def rewind(self) -> None:
        self._copy = None

    def copy_early(self) -> None:
        """If a run has used it before, so that the copying is no part of the next."""
        if self._was_used:
            self()

    def __call__(self) -> Iterator[Any]:
        """The copy. A snapshot leaves what is callable as it is, rather than copy it in turn."""
        if self._copy is None:
            try:
                self._copy = copy.deepcopy(self._iterator)
            except Exception:
                raise IteratorRefused(
                    f"the {self._name} cannot be copied, and would be used up"
                ) from None
            self._was_used = True
        return self._copy

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self(), name)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self())


class ProbeIsolation(Isolation):
    """Each block gets the same items from the iterators."""

    def __init__(self, iterators: Sequence[IteratorCopy]) -> None:
        super().__init__()
        for iterator in iterators:
            iterator.rewind()


def _keep_lazy(module: nn.Module, undo: UndoStack) -> None:
    members = vars(module)
    for held in (members, *(x for x in members.values() if isinstance(x, dict))):
        undo.callback(_refill, held, dict(held))
    undo.callback(setattr, module, "__class__", type(module))
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if is_lazy(tensor):
            undo.callback(_uninitialise, tensor, type(tensor), tensor.data)


def _refill(members: dict[Any, Any], before: dict[Any, Any]) -> None:
    members.clear()
    members.update(before)


def _uninitialise(tensor: torch.Tensor, kind: type[torch.Tensor], data: torch.Tensor) -> None:
    with no_torch_function():
        tensor.data, tensor.__class__ = data, kind

"""Gives modules, parameters and buffers their paths."""

import inspect
import itertools
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from tensorscope.torch_compat.class_cache import class_cache
from tensorscope.torch_compat.internals import (
    is_compiled,
    own_buffers,
    own_children,
    own_members,
)
from tensorscope.torch_compat.offloading import home_of
from tensorscope.tracing.sites import is_users

_LONGEST_LIST = 1024  # of those searched for modules


def root_module(model: Callable[..., Any] | None) -> nn.Module | None:
    """The module itself, or the one that a method such as `generate` is bound to."""
    root = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    return root if isinstance(root, nn.Module) else None


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def argument_names(target: Callable[..., Any], count: int) -> list[str]:
    """What a model calls its first `count` positional arguments."""
    try:
        signature = inspect.signature(target.forward if isinstance(target, nn.Module) else target)
        names = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    except (TypeError, ValueError):  # builtins and TorchScript have no signature
        names = []
    return [*names[:count], *(f"args[{index}]" for index in range(len(names), count))]


@dataclass(slots=True)
class ModuleInfo:
    """What is worked out once about a module, or about a traced function."""

    target: Any  # held, so that its id is not used again
    path: str = ""
    kind: str = ""
    builtin: bool = False
    fusable: bool = False
    lazy: bool = False
    compiled: bool = False

    @classmethod
    def function(cls, function: Callable[..., Any]) -> Self:
        return cls(function, compiled=is_compiled(function))


class Names:
    """Gives each module, parameter and buffer of one run its path.

    Attributes:
        modules: Those that have a name, by id.
        state: The origin and the name of each of their tensors, and the tensor, by its id.
    """

    def __init__(self, root: nn.Module | None) -> None:
        self.modules: dict[int, ModuleInfo] = {}
        self.state: dict[int, tuple[str, str, torch.Tensor]] = {}
        self._roots: set[str] = set()
        if root is not None:
            self.add(root, "")
            self._roots.update(own_children(root).keys())
        self._root_size = len(self.modules)

    def of(
        self, module: nn.Module, frames: Callable[[], Iterable[FrameType]] = tuple
    ) -> ModuleInfo:
        """A module outside the root is named by its variable in `frames`, else by its class."""
        if id(module) not in self.modules:
            name, owner = _variable_holding(module, frames(), self.modules) or (
                type(module).__name__,
                module,
            )
            # Two layers under one name would be confusing; a fresh nn.ReLU() per call is not.
            distinct = any(True for _ in owner.parameters())
            unique, number = name, 1
            while distinct and unique in self._roots:
                number += 1
                unique = f"{name}#{number}"
            self._roots.add(unique)
            self.add(owner, unique)
        return self.modules[id(module)]

    def knows(self, module: nn.Module) -> bool:
        return id(module) in self.modules

    def is_in_root(self, paths: Collection[str]) -> bool:
        """Whether any of these paths leads to the root or to a module inside it."""
        inside = itertools.islice(self.modules.values(), self._root_size)
        return any(info.path in paths for info in inside)

    def locate(self, tensor: torch.Tensor, running: Sequence[ModuleInfo]) -> tuple[str, str]:
        """The origin and name of a tensor that no step made. An attribute counts as a buffer."""
        if entry := self.state.get(id(tensor)):
            return entry[0], entry[1]
        if home := home_of(tensor):
            return "parameter", joined(self.of(home[0]).path, home[1])
        for info in reversed(running):
            if info.kind:
                for key, member in (
                    *vars(info.target).items(),
                    *own_buffers(info.target).items(),
                ):
                    if member is tensor:
                        return "buffer", joined(info.path, key)
        return "parameter" if isinstance(tensor, nn.Parameter) else "", ""

    def parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Those of every module that has a name, each once."""
        return ((name, x) for origin, name, x in self.state.values() if origin == "parameter")

    def add(self, module: nn.Module, path: str) -> None:
        """Name a module, and those inside it that have no name yet."""
        kind, builtin, fusable, lazy = _class_facts(type(module))
        kind = module.__dict__.get("original_name", kind)  # the class that it was exported from
        known, state = self.modules, self.state
        compiled = is_compiled(module)
        known[id(module)] = ModuleInfo(module, path, kind, builtin, fusable, lazy, compiled)
        parameters, children, buffers = own_members(module)
        prefix = path and f"{path}."
        for key, tensor in parameters.items() if parameters else ():
            if tensor is not None:
                state.setdefault(id(tensor), ("parameter", prefix + key, tensor))
        for key, tensor in buffers.items() if buffers else ():
            if tensor is not None:
                state.setdefault(id(tensor), ("buffer", prefix + key, tensor))
        for key, child in children.items() if children else ():
            if child is not None and id(child) not in known:
                self.add(child, prefix + key)


@class_cache
def _class_facts(kind: type) -> tuple[str, bool, bool, bool]:
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    fusable = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
    builtin, lazy = owner.__module__.startswith("torch."), issubclass(kind, LazyModuleMixin)
    return kind.__name__, builtin, issubclass(kind, fusable), lazy


def _variable_holding(
    module: nn.Module, frames: Iterable[FrameType], known: Container[int]
) -> tuple[str, nn.Module] | None:
    """The variable with the largest model that contains this module; the outermost on a tie."""
    best, best_size = None, 0
    sizes: dict[int, int] = {}
    for frame in frames:
        if not is_users(frame.f_code.co_filename):
            continue
        for name, candidate in _module_variables(frame):
            if id(candidate) in known:
                continue
            if id(candidate) not in sizes:
                members = list(candidate.modules())
                sizes[id(candidate)] = len(members) * any(m is module for m in members)
            if sizes[id(candidate)] > best_size:
                best, best_size = (name, candidate), sizes[id(candidate)]
    if best is not None and best[0] == "self":
        return type(best[1]).__name__, best[1]
    return best


def _module_variables(frame: FrameType) -> Iterator[tuple[str, nn.Module]]:
    """Members of lists come first, or a loop variable would name them all alike."""
    scopes = (frame.f_locals, frame.f_globals)
    variables = [(k, v) for scope in scopes for k, v in scope.items() if not k.startswith("_")]
    for name, value in variables:
        if type(value) in (list, tuple, dict) and len(value) <= _LONGEST_LIST and name != "Out":
            items = value.items() if type(value) is dict else enumerate(value)
            yield from ((f"{name}.{key}", x) for key, x in items if _is_module(x))
    yield from ((name, value) for name, value in variables if _is_module(value))


def _is_module(value: object) -> bool:
    # Not isinstance, which would wake a lazy proxy by reading its `__class__`.
    return issubclass(type(value), nn.Module)

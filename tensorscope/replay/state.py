"""Finds the state that a call can reach: modules, and the containers and objects inside them."""

import functools
import itertools
import math
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from tensorscope.replay.containers import Attributes, Container, Variables, contents
from tensorscope.replay.object_kinds import (
    ATOMS,
    SHARED_WITH_THREADS,
    Kind,
    global_names,
    kind_of,
    slot_names,
)
from tensorscope.torch_compat.class_cache import class_cache
from tensorscope.torch_compat.internals import (
    MODULE_HOOKS,
    MODULE_MEMBERS,
    own_members,
    script_attribute_names,
)
from tensorscope.torch_compat.offloading import HOOK, Residence, moves_whole
from tensorscope.torch_compat.process_groups import is_wrapper
from tensorscope.tracing.sites import is_own

# It is given a tensor and whether that is a buffer, and returns what to hold in its place.
Keep = Callable[[torch.Tensor, bool], Any]


@dataclass(frozen=True)
class Reach:
    """How far to look. An attribute can lead to the whole program, as Lightning's trainer does.

    Attributes:
        depth: How many objects deep, below a module.
        objects: How many containers and objects in all, besides a few for each module.
        length: A longer collection is not looked into.
        array_bytes: A larger array is not copied.
        thorough: Whether torch's hooks count, optimizers, class attributes, and the variables of
            the user's methods and hooks.
    """

    depth: int
    objects: int
    length: float
    array_bytes: int
    thorough: bool


# Paid at every call. What it misses makes a replay differ, which is then refused.
AT_A_CALL = Reach(depth=3, objects=256, length=256, array_bytes=1 << 20, thorough=False)
# Paid when a call is made again. What it missed would stay changed.
FOR_A_RERUN = Reach(depth=8, objects=50_000, length=math.inf, array_bytes=256 << 20, thorough=True)

_OBJECTS_PER_MODULE = 8
_DEEPEST_TUPLE = 4
_is_present = functools.partial(operator.is_not, None)


class Resource(NamedTuple):
    """Something that cannot be put back once it has been used, and where it is."""

    container: Container
    key: Any
    member: Any
    kind: Kind


class State:
    """What is reachable from some roots, each part with a copy of what it holds now.

    Attributes:
        saved: Each container with its `contents`, in which `keep` has stood in for the tensors.
        empty: Those of torch's dicts in the modules that hold nothing, which most do.
        lengths: The lists and dicts that are too long to copy.
        seen: All that has been met, by id.
        parameters: Also any other tensor that is being trained.
        structure: Each module's dicts of parameters and of children, with a copy. The module is
            None for a root that has been let go of.
    """

    def __init__(self, reach: Reach, keep: Keep) -> None:
        self.modules: list[nn.Module] = []
        self.saved: list[tuple[Container, Any]] = []
        self.empty: list[Container] = []
        self.lengths: list[tuple[Container, int]] = []
        self.parameters: list[torch.Tensor] = []
        self.structure: list[tuple[nn.Module | None, Container, dict[str, Any]]] = []
        self.resources: list[Resource] = []
        self._reach, self._keep = reach, keep
        self.seen: dict[int, object] = {}  # held, so that no id is used again
        # By whether a module leads to it: each thing that is still to be entered, with its depth.
        self._pending: tuple[deque[tuple[Resource, int]], ...] = deque(), deque()
        self._entered, self._in_model = [0, 0], False

    def __contains__(self, item: object) -> bool:
        return id(item) in self.seen

    def include(self, *roots: object) -> None:
        """Add what these lead to, the nearest first. A function leads to its outer variables."""
        for root in roots:
            if (kind := kind_of(type(root))) is Kind.FUNCTION:
                self._queue(root, kind, 0)
            else:
                self._member(None, None, root, 0)
        while any(self._pending):
            # The variables of a function may lead to a data set, which must not crowd a model out.
            self._in_model = side = bool(self._pending[True])
            member, depth = self._pending[side].popleft()
            if member.kind is Kind.MODULE:
                self._in_model = True
                self._module_tree(member.member)
            elif self._entered[side] < self._reach.objects + _OBJECTS_PER_MODULE * len(
                self.modules
            ):
                self._entered[side] += 1
                self._enter(member.member, member.kind, depth)
            else:
                self._out_of_reach(member)
        self._in_model = False

    def include_containers(self, *containers: Container) -> None:
        """Add what another state has saved, whether or not anything still leads to it."""
        for container in containers:
            if id(container) not in self.seen:
                self.seen[id(container)] = container
                self.saved.append((container, contents(container)))

    def seal(self) -> None:
        """Nothing more will be included, so let go of what is needed only for that."""
        self.seen, self._keep = {}, _unkept

    def let_go_of(self, root: nn.Module) -> None:
        """Hold only what is inside this module, so that it dies when the user drops it."""
        self.modules = [x for x in self.modules if x is not root]
        self.structure = [(None if x is root else x, *rest) for x, *rest in self.structure]  # type: ignore[misc]

    def _module_tree(self, root: nn.Module) -> None:
        seen, reach, modules = self.seen, self._reach, [root]
        structure, trained, empty = self.structure, self.parameters, self.empty
        for module in modules:  # grows as it goes
            members = vars(module)
            parameters, children, buffers = own_members(module)
            style = _style(type(module))
            if parameters:
                held = parameters.copy() if style != "scripted" else dict(parameters.items())
                structure.append((module, parameters, held))
                trained += filter(_is_present, held.values())
            if children:
                held = children.copy() if style != "scripted" else dict(children.items())
                structure.append((module, children, held))
                for child in held.values():
                    if child is not None and id(child) not in seen:
                        seen[id(child)] = child
                        modules.append(child)
            if style == "lazy":
                continue  # it changes class when it makes its parameters, and cannot go back
            if HOOK in members and moves_whole(module):
                self._collection(Attributes(Residence(module), ["device"]), 0)
            if buffers:
                self._buffers(module, buffers, style)
            if style == "scripted":
                self._collection(Attributes(module, script_attribute_names(module)), 0)  # type: ignore[arg-type]
            elif style == "plain":
                empty += itertools.filterfalse(None, (parameters, children, buffers))
                held = members.copy()
                self.saved.append((members, held))
                seen[id(members)] = members
                for key in itertools.filterfalse(MODULE_MEMBERS.__contains__, members):
                    if type(held[key]) not in ATOMS:
                        held[key] = self._member(members, key, held[key], 0)
                if reach.thorough:
                    self._hooks_and_class(module)
        self.modules += modules

    def _buffers(self, module: nn.Module, buffers: Container, style: str) -> None:
        held = {key: x if x is None else self._tensor(x, True) for key, x in buffers.items()}
        self.saved.append((Attributes(module, held) if style == "scripted" else buffers, held))

    def _hooks_and_class(self, module: nn.Module) -> None:
        dicts = list(filter(_is_present, map(vars(module).get, MODULE_HOOKS)))
        self.empty += itertools.filterfalse(None, dicts)
        for hooks in filter(None, dicts):
            self.saved.append((hooks, contents(hooks)))
            for hook in hooks.values():
                self._member(None, None, hook, 0)
        self.saved += [(x, x.copy()) for x in own_members(module)[:2] if x]
        self._class(type(module), 0)

    def _member(
        self, container: Container, key: Any, item: Any, depth: int, nested: int = 0
    ) -> Any:
        """Note one member of a container, and return what to hold in its place."""
        kind = kind_of(type(item))
        if kind is Kind.TENSOR:
            return self._tensor(item, False)
        if kind is Kind.TUPLE:
            if nested > _DEEPEST_TUPLE or len(item) > self._reach.length or _all_atoms(item):
                return item
            held = [self._member(None, None, x, depth, nested + 1) for x in item]
            is_same = all(x is y for x, y in zip(held, item, strict=True))
            return item if is_same else TupleOf(type(item), held)
        if kind is Kind.OBJECT and _is_shared_with_threads(item):
            kind = Kind.CHANNEL  # another thread may be changing its attributes
        if kind is Kind.ITERATOR or kind is Kind.CHANNEL:
            if item is not sys.stdout and item is not sys.stderr:  # prints repeat in any case
                self.resources.append(Resource(container, key, item, kind))
        elif kind is not Kind.FIXED and (kind is not Kind.FUNCTION or self._follows(container)):
            self._queue(item, kind, depth, (container, key))
        return item

    def _tensor(self, tensor: torch.Tensor, is_buffer: bool) -> Any:
        if isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
            self.parameters.append(tensor)
            return tensor
        return self._keep(tensor, is_buffer)

    def _follows(self, container: Container) -> bool:
        return self._reach.thorough or isinstance(container, Variables)

    def _queue(
        self, item: object, kind: Kind, depth: int, place: tuple[Container, Any] = (None, None)
    ) -> None:
        if id(item) in self.seen:
            return
        member = Resource(*place, item, kind)
        if kind is Kind.MODULE or depth <= self._reach.depth:
            self.seen[id(item)] = item
            self._pending[self._in_model].append((member, depth))
        else:
            self._out_of_reach(member)

    def _out_of_reach(self, member: Resource) -> None:
        if self._reach.thorough and member.kind is not Kind.FUNCTION:
            self.resources.append(member)

    def _enter(self, item: Any, kind: Kind, depth: int) -> None:
        if kind is Kind.COLLECTION:
            self._collection(item, depth)
        elif kind is Kind.FUNCTION:
            self._function(item, depth)
        elif kind is Kind.GENERATOR:
            generator = item.bit_generator if isinstance(item, np.random.Generator) else item
            self.saved.append((generator, contents(generator)))
        elif kind is Kind.ARRAY:
            if item.flags.writeable and item.nbytes <= self._reach.array_bytes:
                self.saved.append((item, contents(item)))
        elif self._reach.thorough or not isinstance(item, torch.optim.Optimizer):
            self._object(item, depth + 1)

    def _object(self, item: object, depth: int) -> None:
        if type(item).__dictoffset__:
            self._collection(object.__getattribute__(item, "__dict__"), depth)
        if slots := slot_names(type(item)):
            self._collection(Attributes(item, slots), depth)
        if self._reach.thorough:
            self._class(type(item), depth)

    def _collection(self, container: Container, depth: int) -> None:
        if isinstance(container, list | dict | set | deque) and len(container) > self._reach.length:
            if isinstance(container, list | dict):
                self.lengths.append((container, len(container)))
            return
        held = contents(container)
        self.seen[id(container)] = container
        self.saved.append((container, held))
        is_mapping = isinstance(held, dict)
        if not _all_atoms(held.values() if is_mapping else held):
            place = None if isinstance(container, set) else container
            for key, member in held.items() if is_mapping else enumerate(held):
                if type(member) not in ATOMS:
                    held[key] = self._member(place, key, member, depth)

    def _function(self, function: Any, depth: int) -> None:
        if isinstance(function, MethodType):
            self._member(None, None, function.__self__, depth)
        elif isinstance(function, functools.partial):
            self._queue(function.func, kind_of(type(function.func)), depth)
            for argument in (*function.args, *function.keywords.values()):
                self._member(None, None, argument, depth)
        elif is_own(function.__code__.co_filename):
            self._collection(Variables(function, global_names(function.__code__)), depth + 1)
            for default in (
                *(function.__defaults__ or ()),
                *(function.__kwdefaults__ or {}).values(),
            ):
                self._member(None, None, default, depth)
        elif isinstance(inner := getattr(function, "__wrapped__", None), FunctionType):
            self._queue(inner, Kind.FUNCTION, depth)

    def _class(self, cls: type, depth: int) -> None:
        if id(cls) in self.seen:
            return
        for base in cls.__mro__:
            methods = [x for x in vars(base).values() if isinstance(x, FunctionType)]
            if id(base) not in self.seen and any(is_own(x.__code__.co_filename) for x in methods):
                self.seen[id(base)] = base
                data = [k for k, x in vars(base).items() if not hasattr(x, "__get__")]
                self._collection(Attributes(base, (x for x in data if x[:2] != "__")), depth)
                for method in methods:
                    self._queue(method, Kind.FUNCTION, depth)
        self.seen[id(cls)] = cls


class Member(NamedTuple):
    """Stands for a tensor that is kept in a list beside the state."""

    position: int


class TupleOf(NamedTuple):
    """Stands for a tuple in which `keep` has stood in for a tensor."""

    kind: type[tuple[Any, ...]]
    members: list[Any]


@class_cache
def _style(cls: type) -> str:
    if issubclass(cls, LazyModuleMixin):
        return "lazy"
    if issubclass(cls, torch.jit.ScriptModule):
        return "scripted"
    return "wrapper" if is_wrapper(cls) else "plain"  # a wrapper's attributes are the job's


def _all_atoms(members: Iterable[object]) -> bool:
    return ATOMS.issuperset(map(type, members))


def _is_shared_with_threads(item: object) -> bool:
    members = object.__getattribute__(item, "__dict__") if type(item).__dictoffset__ else {}
    return any(issubclass(type(x), SHARED_WITH_THREADS) for x in members.values())


def _unkept(tensor: torch.Tensor, is_buffer: bool) -> torch.Tensor:
    return tensor

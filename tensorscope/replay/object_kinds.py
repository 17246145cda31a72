"""Sorts the objects that a model refers to by what a call can do to them."""

import collections
import dis
import enum
import functools
import io
import queue
import random
import socket
import sys
import threading
from argparse import Namespace
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)

import numpy as np
import torch
from torch import nn

from tensorscope.replay.containers import GENERATORS
from tensorscope.torch_compat.class_cache import class_cache
from tensorscope.torch_compat.offloading import WEIGHT_STORES
from tensorscope.tracing.sites import nested_code


class Kind(enum.Enum):
    FIXED = enum.auto()  # immutable, or none of the model's state
    TENSOR = enum.auto()
    MODULE = enum.auto()
    TUPLE = enum.auto()
    COLLECTION = enum.auto()
    ARRAY = enum.auto()
    GENERATOR = enum.auto()
    OBJECT = enum.auto()  # its state is in its attributes
    FUNCTION = enum.auto()
    ITERATOR = enum.auto()  # this and the next have state that cannot be put back
    CHANNEL = enum.auto()  # a file, a socket, a queue or a thread


ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device})

SHARED_WITH_THREADS = (socket.socket, queue.Queue, queue.SimpleQueue, threading.Thread)

_BY_BASE: tuple[tuple[Kind, type | tuple[type, ...]], ...] = (
    (Kind.TENSOR, torch.Tensor),
    (Kind.MODULE, nn.Module),
    (Kind.FIXED, (torch.Size, np.memmap, random.SystemRandom, enum.Enum, BaseException)),
    (Kind.FIXED, (type, ModuleType, str, int, float, torch.utils.data.Dataset)),
    (Kind.TUPLE, tuple),
    (Kind.COLLECTION, (list, dict, set, collections.deque, bytearray)),
    (Kind.ARRAY, np.ndarray),
    (Kind.GENERATOR, (*GENERATORS, np.random.Generator)),
    (Kind.FUNCTION, (FunctionType, MethodType, functools.partial)),
    (Kind.CHANNEL, (io.IOBase, *SHARED_WITH_THREADS)),
    (Kind.OBJECT, (SimpleNamespace, Namespace, collections.UserDict, collections.UserList)),
)
_STATEFUL_IN_TORCH = ("torch.optim", "torch.amp", "torch.nn.", "torch.ao", "torch.distributions")


@class_cache
def kind_of(cls: type) -> Kind:
    """Asked of the class, since an instance's `__getattr__` may do anything."""
    for kind, bases in _BY_BASE:
        if issubclass(cls, bases):
            return kind
    if _is_plain(cls):
        return Kind.OBJECT
    return Kind.ITERATOR if hasattr(cls, "__next__") else Kind.FIXED


@class_cache
def slot_names(cls: type) -> tuple[str, ...]:
    bases = (base for base in cls.__mro__ if "__slots__" in vars(base))
    members = ((name, x) for base in bases for name, x in vars(base).items())
    return tuple(name for name, x in members if isinstance(x, MemberDescriptorType))


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    """Those that the code, or any inside it, reads or assigns."""
    instructions = (x for inner in nested_code(code) for x in dis.get_instructions(inner))
    return tuple(dict.fromkeys(x.argval for x in instructions if x.opname.endswith("_GLOBAL")))


def _is_plain(cls: type) -> bool:
    """Loggers, process groups, compilers and the like have attributes too, but are no model's."""
    home = str(getattr(cls, "__module__", ""))
    if home == WEIGHT_STORES:
        return False
    package = home.partition(".")[0]
    if package in ("torch", "tensorscope"):
        return home.startswith(_STATEFUL_IN_TORCH) and bool(cls.__dictoffset__)
    is_standard = package in sys.stdlib_module_names and package != "builtins"
    return not is_standard and bool(cls.__dictoffset__ or slot_names(cls))

"""What torch's loader of `.pt2` files would find, asked without loading one."""

import dataclasses
from collections.abc import Callable
from typing import IO, Any

import torch
from torch.utils import _pytree


def archive_members(file: IO[bytes]) -> tuple[list[str], Callable[[str], bytes]]:
    """The names in the archive, and a function that reads one. This is torch's own reader, since
    `zipfile` may pick another of two members with one name."""
    reader: Any = torch._C.PyTorchFileReader(file)
    return reader.get_all_records(), reader.get_record


def operator_parameters(namespace: str, name: str, overload: str) -> dict[str, str] | None:
    """The type of each parameter of an op, by name. None if there is no such op."""
    packet = getattr(getattr(torch.ops, namespace), name, None)
    op = getattr(packet, overload, None)
    if not isinstance(op, torch._ops.OpOverload):
        return None
    return {x.name: str(x.type) for x in op._schema.arguments}


def is_registered_dataclass(name: str) -> bool:
    """Whether this process has registered a dataclass by that name, with no reader of its own."""
    kind = _pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name)
    if kind is None or not dataclasses.is_dataclass(kind):
        return False
    return _pytree.SUPPORTED_SERIALIZED_TYPES[kind].from_dumpable_context is None

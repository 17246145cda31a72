"""Writes down how a module's output is put together."""

from typing import Any

import torch

from tensorscope.record.steps import Opaque, Returned
from tensorscope.tracing.dataflow import Dataflow

_MAX_MEMBERS, _MAX_DEPTH = 64, 3
NONE = Opaque("None")


def outline(output: Any, flow: Dataflow, depth: int = 0) -> Returned:
    """The output with a value for each tensor, and only the class of what is no container."""
    kind = type(output)
    if issubclass(kind, torch.Tensor):
        return flow.read(output)
    if not issubclass(kind, tuple | list | dict) or depth == _MAX_DEPTH:
        return NONE if output is None else Opaque(kind.__name__)
    names = getattr(kind, "_fields", None)
    if issubclass(kind, dict):  # a subclass's own methods may do anything
        names, output = dict.keys(output), dict.values(output)
    if len(output) > _MAX_MEMBERS:
        return Opaque(kind.__name__)
    members: list[Returned] = []
    for member in output:  # this is on the hot path, so the usual members take no call of it
        if type(member) is torch.Tensor:
            members.append(flow.read(member))
        else:
            members.append(NONE if member is None else outline(member, flow, depth + 1))
    return tuple(members) if names is None else dict(zip(map(str, names), members, strict=False))

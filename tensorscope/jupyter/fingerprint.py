"""Numbers that change when a model or an input does, and that keep nothing alive."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from tensorscope.record.collector import collector_paused
from tensorscope.replay.object_kinds import ATOMS, Kind, kind_of
from tensorscope.replay.state import AT_A_CALL, State, TupleOf
from tensorscope.replay.weights import WeightsChecksum
from tensorscope.torch_compat.internals import (
    MODULE_MEMBERS,
    no_torch_function,
    own_buffers,
    unobserved,
    versions,
)

_REACH = replace(AT_A_CALL, thorough=True)  # hooks too, and the variables that `forward` names
_MAX_WHOLE = 1 << 22  # elements; of the tensors past them, a row and a column are read


class Fingerprint(NamedTuple):
    """A number for each part of a model, and how many modules it has."""

    parts: dict[str, int]
    modules: int


def fingerprint(*roots: object) -> Fingerprint:
    """Of all that these lead to. It has no parts if they cannot be read."""
    held: list[torch.Tensor] = []

    def keep(tensor: torch.Tensor, is_buffer: bool) -> None:
        held.append(tensor)

    state = State(_REACH, keep)
    try:
        with no_torch_function(), unobserved(), collector_paused():
            state.include(*roots)
            modules, weights = state.modules, state.parameters
            resident = [x for x in weights if not x.is_meta]  # offloading makes those anew
            unread = set(_unread_buffers(modules))
            parts = {
                "layers": hash(tuple((id(x), type(x)) for x in modules)),
                "modes": hash(tuple(getattr(x, "training", None) for x in modules)),
                "weights": hash((*map(id, resident), *versions(resident), _values(weights))),
                "buffers": _values([x for x in held if id(x) not in unread]),
                "attributes, hooks or code": hash((*_settings(state), *map(_token, roots))),
            }
            return Fingerprint(parts, len(modules))
    except Exception:  # such as after a device-side assert; the sidebar must still answer
        return Fingerprint({}, 0)


def _unread_buffers(modules: Sequence[nn.Module]) -> Iterator[int]:
    """In train mode every call writes to a norm's running statistics, and none reads them."""
    for module in modules:
        if vars(module).get("track_running_stats") and module.training:
            yield from map(id, own_buffers(module).values())


def _values(tensors: Sequence[torch.Tensor]) -> int:
    left, read, kinds = _MAX_WHOLE, [], []
    for tensor in tensors:
        if nn.parameter.is_lazy(tensor) or tensor.is_nested:
            continue
        kinds.append((tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad))
        is_whole = tensor.ndim > 1 and tensor.numel() <= left and _is_one_block(tensor)
        left -= tensor.numel() * is_whole
        read.append(tensor.detach().view(-1) if is_whole else tensor)
    return hash((*kinds, *map(int, (WeightsChecksum(read).sums or {}).values())))


def _is_one_block(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_plain and tensor.is_contiguous() and tensor.untyped_storage().nbytes() > 0


def _settings(state: State) -> Iterator[object]:
    """A random generator is left out, since every call moves it on."""
    for container, held in state.saved:
        if isinstance(container, np.ndarray):
            yield held.shape, zlib.crc32(held.tobytes())
        elif kind_of(type(container)) is Kind.GENERATOR:
            continue
        elif isinstance(held, dict):
            for key in itertools.filterfalse(MODULE_MEMBERS.__contains__, held):
                yield key if type(key) is str else _token(key), _token(held[key])
            yield None  # the next container's members are not this one's
        else:
            yield tuple(map(_token, held))
    yield tuple(length for _, length in state.lengths)
    for kind in dict.fromkeys(map(type, state.modules)):  # which `%autoreload` rewrites
        yield _token(getattr(kind, "forward", None))


def _token(item: Any) -> object:
    """What has contents counts by those, which the state has too. All else is itself."""
    if type(item) in ATOMS:
        return repr(item)  # since -1 and -2 have one hash, and NaN has many
    if type(item) is TupleOf:
        return tuple(map(_token, item.members))
    if type(item) is FunctionType:
        return item.__code__
    kind = kind_of(type(item))
    if kind is Kind.TUPLE:
        return tuple(map(_token, item))
    return id(item) if kind in (Kind.FIXED, Kind.FUNCTION) else type(item)

"""Keeps whatever Tensorscope runs by itself inside this process.

A collective that one rank starts alone hangs the job, or pairs up with the wrong one and spoils
its numbers. So sharded models are refused, DDP is stepped round, and the rest is stopped in time.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tensorscope.errors import Refused, ReplayError
from tensorscope.torch_compat import data_parallel, deepspeed_engine
from tensorscope.torch_compat.class_cache import class_cache
from tensorscope.torch_compat.internals import (
    StopCollectives,
    clones_its_output,
    is_distributed,
    own_parameters,
    push_dispatch_mode,
)
from tensorscope.torch_compat.nesting import mapped
from tensorscope.torch_compat.undo import UndoStack

_WRAPPERS = {"torch.distributed.fsdp": "FSDP", "torch.distributed._composable": "replicate()"}
_bypassing: set[nn.Module] = set()  # one block may be inside another


def has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def has_peers() -> bool:
    return has_group() and torch.distributed.get_world_size() > 1


def collectives_so_far() -> int:
    """A number that grows whenever this process communicates, in any group."""
    groups = torch.distributed.distributed_c10d._world.pg_map if has_group() else ()
    return sum(map(collectives_of, groups))


def collectives_of(group: Any) -> int:
    """Ranks of a group have the same number at the same point of their program."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # a backend that does not count, such as MPI
        return 0


def require_standalone(modules: Iterable[nn.Module]) -> None:
    """Refuse modules that cannot run, or be differentiated, without the other ranks."""
    for module in modules if torch.distributed.is_available() else ():
        if reason := _obstacle(module):
            raise _refusal(reason)


def bypass_ddp(modules: Iterable[nn.Module], undo: UndoStack) -> None:
    """The group may be gone by now, as after a `finally` in the user's code."""
    for module in modules:
        if module in _bypassing:
            continue
        if isinstance(module, DistributedDataParallel):
            # With a static graph, even `autograd.grad` would start the first all-reduce.
            _bypass(module, undo, forward=_local_forward(module), static_graph=False)
        elif deepspeed_engine.is_engine(type(module)):
            _bypass(module, undo, forward=functools.partial(deepspeed_engine.call_module, module))


def stop_collectives(undo: UndoStack) -> None:
    """Until the stack closes, a collective in this thread raises `Refused` before it starts."""
    if has_group():
        push_dispatch_mode(StopCollectives(_stop), undo)


def is_wrapper(kind: type) -> bool:
    """Whether this class is DDP's, FSDP's or DeepSpeed's, whose attributes are the job's."""
    is_bypassed = issubclass(kind, DistributedDataParallel) or deepspeed_engine.is_engine(kind)
    return is_bypassed or bool(_wrapper(kind))


def _obstacle(module: nn.Module) -> str:
    """Stopping one of these halfway would leave it in a state that it cannot go on from."""
    if wrapper := _wrapper(type(module)):
        return f"uses {wrapper}"
    if isinstance(module, nn.SyncBatchNorm) and module.training and has_group():
        return "uses SyncBatchNorm"
    parameters = own_parameters(module).values()
    if any(map(deepspeed_engine.is_partitioned, parameters)):
        return "uses ZeRO-3"
    return "uses DTensor" * any(is_distributed(type(x)) for x in parameters)


@class_cache
def _wrapper(kind: type) -> str:
    homes = [base.__module__ for base in kind.__mro__]
    return next((name for x, name in _WRAPPERS.items() if any(y.startswith(x) for y in homes)), "")


def _local_forward(ddp: DistributedDataParallel) -> Callable[..., Any]:
    """DDP's own forward broadcasts buffers, and arms the all-reduce of the next backward pass."""
    clones = clones_its_output(ddp)

    @functools.wraps(ddp.module.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if ddp.device_ids:
            args, kwargs = data_parallel.moved_as_by(ddp, args, kwargs)
        output = ddp.module(*args, **kwargs)
        return mapped(output, torch.Tensor, torch.clone, objects=False) if clones else output

    return forward


def _bypass(wrapper: nn.Module, undo: UndoStack, **replaced: object) -> None:
    members = vars(wrapper)
    undo.callback(members.update, {x: members[x] for x in replaced if x in members})
    undo.callback(members.pop, "forward", None)
    undo.callback(_bypassing.discard, wrapper)
    _bypassing.add(wrapper)
    members.update(replaced)


def _stop(what: str) -> None:
    raise Refused(str(_refusal(f"uses {what}")))


def _refusal(reason: str) -> ReplayError:
    return ReplayError(
        f"The model {reason}, so running it on this rank alone could start a collective that the "
        "others never join."
    )

"""Keeps whatever Tensorscope runs by itself inside this process.

A collective that one rank starts alone hangs the job, or pairs up with the wrong one and spoils
its numbers. So sharded models are refused, DDP is stepped round, and the rest is stopped in time.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tensorscope.errors import ReplayError
from tensorscope.torch_compat.internals import (
    StopCollectives,
    clones_its_output,
    is_distributed,
    own_parameters,
)
from tensorscope.torch_compat.nesting import mapped

_WRAPPERS = {"torch.distributed.fsdp": "FSDP", "torch.distributed._composable": "replicate()"}
_bypassing: set[nn.Module] = set()  # one block may be inside another


class _Stopped(BaseException):
    """The model's `except Exception` cannot catch it."""


def has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def has_peers() -> bool:
    return has_group() and torch.distributed.get_world_size() > 1


@contextmanager
def no_collectives(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For a block that runs these modules again, or differentiates what they gave. It raises
    `ReplayError` rather than talk to another rank. `modules` has those inside each, too."""
    with ExitStack() as undo:
        # The group may be gone by now, as after a `finally` in the user's code.
        for module in modules if torch.distributed.is_available() else ():
            if reason := _obstacle(module):
                raise _refusal(reason)
            if isinstance(module, DistributedDataParallel) and module not in _bypassing:
                undo.enter_context(_bypassed(module))
        if has_group():
            undo.enter_context(StopCollectives(_stop))
        try:
            yield
        except _Stopped as stopped:
            raise _refusal(str(stopped)) from None


def _obstacle(module: nn.Module) -> str:
    """Stopping one of these halfway would leave it in a state that it cannot go on from."""
    if wrapper := _wrapper(type(module)):  # type: ignore[arg-type]
        return f"uses {wrapper}"
    if isinstance(module, nn.SyncBatchNorm) and module.training and has_group():
        return "uses SyncBatchNorm"
    return "uses DTensor" * any(is_distributed(type(x)) for x in own_parameters(module).values())


@functools.lru_cache(maxsize=1024)
def _wrapper(kind: type) -> str:
    homes = [base.__module__ for base in kind.__mro__]
    return next((name for x, name in _WRAPPERS.items() if any(y.startswith(x) for y in homes)), "")


@contextmanager
def _bypassed(ddp: DistributedDataParallel) -> Iterator[None]:
    """DDP's own forward broadcasts buffers, and arms the all-reduce of the next backward pass."""
    clones = clones_its_output(ddp)

    @functools.wraps(ddp.module.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if ddp.device_ids:
            args, kwargs = mapped((args, kwargs), torch.Tensor, lambda x: x.to(ddp.device))
        output = ddp.module(*args, **kwargs)
        return mapped(output, torch.Tensor, torch.clone, objects=False) if clones else output

    members = vars(ddp)
    with ExitStack() as undo:
        undo.callback(members.update, {x: members[x] for x in members if x == "forward"})
        undo.callback(members.pop, "forward", None)
        # With a static graph, even `autograd.grad` would start the first iteration's all-reduce.
        undo.callback(members.update, static_graph=ddp.static_graph)
        undo.callback(_bypassing.discard, ddp)
        _bypassing.add(ddp)
        members.update(forward=forward, static_graph=False)
        yield


def _stop(what: str) -> None:
    raise _Stopped(f"uses {what}")


def _refusal(reason: str) -> ReplayError:
    return ReplayError(
        f"The model {reason}, so running it on this rank alone could start a collective that the "
        "others never join."
    )

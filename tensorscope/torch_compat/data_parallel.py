"""What DistributedDataParallel knows about its replicas, and keeps to itself."""

import gc
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel, distributed

# These compress the gradients, and still give every rank the same.
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks")


def live_wrappers() -> list[DistributedDataParallel]:
    """A module has no reference to its wrapper, so this searches the heap, in some 50 ms."""
    found = [x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel)]
    return [x for x in found if "reducer" in vars(x)]


def is_inside(ddp: DistributedDataParallel) -> bool:
    """Whether its forward is running, which `ddp.forward(x)` does without a module call."""
    return DistributedDataParallel._active_ddp_module is ddp


def moved_as_by(ddp: DistributedDataParallel, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments on the device in `device_ids`, by the very ops that DDP's forward uses."""
    assert ddp.device_ids
    device = torch.device(ddp.device_type, ddp.device_ids[0])
    move: Any = vars(distributed)["_to_kwargs"]
    moved = move(args, kwargs, device, ddp.use_side_stream_for_tensor_copies)
    return (moved[0][0], moved[1][0]) if args or kwargs else (args, kwargs)


def keeps_replicas_equal(ddp: DistributedDataParallel) -> bool:
    """Any other communication hook may be local SGD, or gossip, or may step by itself."""
    homes = (getattr(hook, "__module__", "") for hook, _ in ddp._comm_hooks)
    return all(home.endswith(_AVERAGING_HOOKS) for home in homes)


def has_joined(ddp: DistributedDataParallel) -> bool:
    """Whether it is, or has been, in a `join` for uneven inputs."""
    return bool(ddp._join_config.enable)


def parameters_when_wrapped(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    return list(ddp._module_parameters)


def reduced_count(ddp: DistributedDataParallel) -> int:
    """How many of those needed a gradient then. It reduces no others."""
    return int(ddp._get_ddp_logging_data()["num_parameter_tensors"])

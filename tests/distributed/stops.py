"""Ways in which a NaN on rank 1 can come at a bad time. Part of the job in job.py."""

import contextlib
import math
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tensorscope as ts
from tensorscope.training.distributed import stopping
from tests.distributed.models import BAD_ITERATION


@contextlib.contextmanager
def patience(if_late, otherwise):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stopping, "SECONDS_IF_LATE", if_late)
        patch.setattr(stopping, "SECONDS_OTHERWISE", otherwise)
        yield


def local(tensor):
    return getattr(tensor, "to_local", lambda: tensor)().detach()


def stopped(directory, fault, delay=None, by_hand=False, batches=5, watched=True):
    """Whether this rank raised, where, and whether its weights moved from the bad iteration on."""
    torch.manual_seed(0)
    net, rank, store = nn.Linear(4, 2), dist.get_rank(), dist.group.WORLD.get_group_store()
    model = fully_shard(net) if fault == "shard" else DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    watch = ts.load(model).watch(directory) if watched else contextlib.nullcontext()
    joined = model.join() if "uneven" in directory.name else contextlib.nullcontext()
    raised, before = False, None
    try:
        with warnings.catch_warnings(action="ignore"), watch, joined:
            for iteration in range(batches):
                store.set(f"{directory} {rank} began {iteration}", "yes")
                is_bad = (rank, iteration) == (1, BAD_ITERATION)
                model.zero_grad()
                x = torch.randn(3, 4) * (math.nan if is_bad and fault == "input" else 1)
                loss = model(x).square().mean() + (math.nan if is_bad and fault == "loss" else 0)
                loss.backward()
                if is_bad and fault == "shard":
                    local(net.weight.grad)[0, 0] = math.nan
                if iteration == BAD_ITERATION:
                    before = local(net.weight).clone()
                    if delay == "until the other has stepped" and rank == 1:
                        store.wait([f"{directory} 0 began {iteration + 1}"])
                    time.sleep(1.5 * (delay == rank))
                if by_hand:
                    with torch.no_grad():
                        for weight in model.parameters():
                            weight -= 0.1 * weight.grad
                else:
                    optimizer.step()
    except ts.NonFiniteError:
        raised = True
    dist.barrier()  # which hangs, or pairs with another collective, unless they stop together
    moved = before is not None and not local(net.weight).equal(before)
    return {"raised": raised, "at": iteration, "moved": moved}


def run_all(out):
    rank, seen = dist.get_rank(), {}

    def case(name, *args, **kwargs):
        seen[name] = stopped(out / f"stops-{name}", *args, **kwargs)

    with patience(20, 0.1):
        case("late receiver", "input", delay=0)
    with patience(20, 1):  # for the rank that has heard of the failure to say so
        case("late loss", "loss", delay=1)
        case("late shard", "shard", delay=1)
    case("by hand", "loss", by_hand=True)
    case("unwatched", "input", batches=BAD_ITERATION + 1, watched=rank == 1)
    with patience(0.3, 0.3):
        case("too late", "loss", delay="until the other has stepped")
        case("too late by hand", "loss", delay="until the other has stepped", by_hand=True)
        case("uneven inputs", "input", batches=5 if rank else BAD_ITERATION)
    return seen

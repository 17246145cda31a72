"""Replicas that drift apart, and ranks that are meant to differ. Part of the job in job.py."""

import contextlib
import linecache
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import tensorscope as ts

# Words of the cause, the first iteration with the fault, and words of the line that is blamed.
FAULTS = {
    "bypass": ("goes round the DistributedDataParallel wrapper", 0, "forward(x)"),
    "no_sync": ("under `no_sync`", 0, "forward(x)"),
    "seeds": ("before the first update", 0, "forward(x)"),
    "seeds by hand": ("before the first update", 0, "optimizer.step()"),
    "one steps": ("Rank 0 has made 1 update, and rank 1 none", 0, "optimizer.step()"),
    "added": ("added to the model after wrapping", 0, "forward(x)"),
    "unfrozen": ("2 parameters needed no gradient", 0, "forward(x)"),
    "scheduler": ("0.05 on rank 0 and 0.1 on rank 1", 1, "optimizer.step()"),
}
HEALTHY = [
    *("accumulating", "forward", "compressed", "zero", "uneven", "sam", "ignored", "by hand"),
    *("local sgd", "local sgd hook", "independent", "column parallel"),
]


def built(case, rank):
    is_own = case.startswith("seeds") or case in ("independent", "column parallel")
    torch.manual_seed(rank if is_own else 0)
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    if case == "column parallel":  # a sum gives every rank's columns the same gradient
        return (net := net[0]), net
    if case.endswith("by hand") or case == "independent":
        return net, net
    if case == "ignored":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["2.bias"])
    net[0].requires_grad_(case != "unfrozen")
    model = DistributedDataParallel(net, init_sync=not is_own)
    net[0].requires_grad_()
    if case == "added":
        net.append(nn.Linear(1, 1))
    if case == "compressed":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if case == "local sgd hook":
        state = post_localSGD_hook.PostLocalSGDState(None, None, 1, False)
        model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    return net, model


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= 2


def train(case, rank, net, model, batches):
    forward = {"bypass": net, "forward": model.forward}.get(case, model)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    if case == "zero":
        optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=0.1)
    data = torch.Generator().manual_seed(0 if case == "column parallel" else rank)

    def backward(is_local):
        x = torch.randn(5, 4, generator=data)
        with model.no_sync() if is_local else contextlib.nullcontext():
            y = forward(x)
            target = x.prod(1) if (case, rank) == ("broadcasting", 1) else x[:, :1] * x[:, 1:2]
            (y.sum() if case == "column parallel" else (y - target).square().mean()).backward()

    for iteration in range(batches):
        optimizer.zero_grad()
        for _ in range(rank + 1 if case == "accumulating" else 0):
            backward(is_local=True)
        backward(is_local=case in ("no_sync", "local sgd", "sam"))
        if case == "sam":
            before = [x.detach().clone() for x in net.parameters()]
            for weight in net.parameters():
                weight.data.add_(weight.grad, alpha=0.05)
            optimizer.zero_grad()
            backward(is_local=False)
            for weight, old in zip(net.parameters(), before, strict=True):
                weight.data.copy_(old)
        if case.endswith("by hand"):
            average(x.grad for x in net.parameters())
        if case in ("independent", "column parallel"):
            dist.barrier()
        if case != "one steps" or rank == 0:
            optimizer.step()
        if (case, rank) == ("scheduler", 0):
            optimizer.param_groups[0]["lr"] = 0.05
        if case == "local sgd" and iteration == 3:
            average(x.data for x in net.parameters())


def watched(case, directory):
    net, model = built(case, rank := dist.get_rank())
    with warnings.catch_warnings(action="ignore"), ts.load(net).watch(directory) as watch:
        for _ in range(2 if case == "uneven" else 0):
            with model.join():
                train(case, rank, net, model, 1 + rank)
        train(case, rank, net, model, 6)
        dist.barrier()
    assert not [x for x in watch.report().splitlines() if "failed" in x], watch.report()
    found = watch.findings
    if case in FAULTS:
        found = found.query("check == 'ranks-out-of-sync'")
    rows = found[["cause", "iteration", "file", "line"]].values.tolist()
    return [[cause, number, linecache.getline(file, line)] for cause, number, file, line in rows]


def run_all(out):
    cases = [*FAULTS, *HEALTHY, "broadcasting"]
    return {case: watched(case, out / f"replicas-{case}") for case in cases}

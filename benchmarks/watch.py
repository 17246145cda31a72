"""What `scope.watch` adds to training with every check on, and whether its memory stays flat."""

import argparse
import gc
import itertools
import json
import sys
import timeit
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import tensorscope as ts
from benchmarks.markdown import print_header, print_row
from benchmarks.overhead import against, describe
from benchmarks.timing import compare
from tensorscope.api.watch import watch_session_of
from tensorscope.jupyter.watch_frames import FollowedWatch

LONG_RUN = 20_000  # iterations


class Workload(NamedTuple):
    """`loss` gives that of the batch with this number."""

    model: nn.Module
    loss: Callable[[int], torch.Tensor]
    batch: str
    steps: int
    target: float
    rate: float = 1e-3


def mlp(device: str) -> Workload:
    layers = nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    model, x = nn.Sequential(*layers).to(device), torch.randn(1000, 64, 64, device=device)
    batches = list(zip(x, (x[..., :10] + x[..., 10:20].roll(1, 1)).argmax(2), strict=True))

    def loss(step: int) -> torch.Tensor:
        inputs, labels = batches[step % len(batches)]
        return F.cross_entropy(model(inputs), labels)

    return Workload(model, loss, "64", 1000, 1.3)


def small_gpt2(device: str) -> Workload:
    config = transformers.GPT2Config(vocab_size=1000, n_embd=128, n_layer=2, n_head=4)
    model = transformers.GPT2LMHeadModel(config).to(device)
    ids = torch.randint(1000, (200, 8, 64), device=device)
    return Workload(model, lambda n: model(ids[n], labels=ids[n]).loss, "8 x 64", 200, 1.08)


def distilgpt2(device: str) -> Workload:
    model = ts.load("hf:distilbert/distilgpt2", device=device).model.train()
    ids = torch.randint(50_000, (16, 2, 128), device=device)
    return Workload(model, lambda n: model(ids[n], labels=ids[n]).loss, "2 x 128", 16, 1.03, 1e-5)


WORKLOADS = {"mlp": mlp, "small_gpt2": small_gpt2, "distilgpt2": distilgpt2}


@torch.enable_grad()
def train(workload: Workload, optimizer: torch.optim.Optimizer, steps: int) -> None:
    for step in range(steps):
        optimizer.zero_grad()
        workload.loss(step).backward()
        optimizer.step()


def time_row(name: str, rounds: int, device: str) -> list[str]:
    workload = WORKLOADS[name](device)
    optimizer = torch.optim.AdamW(workload.model.parameters(), workload.rate)

    def watched() -> None:
        with ts.load(workload.model).watch() as watch:
            train(workload, optimizer, workload.steps)
        watch.assert_ok()

    result = compare(
        lambda: train(workload, optimizer, workload.steps), {"watch": watched}, rounds, device
    )
    plain = f"{result.plain_seconds / workload.steps * 1e3:,.3g} ms"
    ratio = against(result.ratios["watch"], workload.target)
    return [name, workload.batch, f"{workload.steps:,}", plain, ratio]


def blocks_held() -> list[int]:
    """Python's live memory blocks after each quarter of a long run."""
    workload, counts = mlp("cpu"), []
    optimizer = torch.optim.SGD(workload.model.parameters(), 0.01)
    with ts.load(workload.model).watch():
        for _ in range(4):
            train(workload, optimizer, LONG_RUN // 4)
            gc.collect()
            counts.append(sys.getallocatedblocks())
    return counts


def push_row(layers: int, iterations: int) -> list[str]:
    """What a notebook's live view costs for each push, on a history of noise."""
    session = watch_session_of(ts.load(nn.Identity()).watch())
    columns = [f"h.{n}/{x}" for n in range(layers) for x in ("grad_norm", "update_ratio")]
    columns += ["loss", "grad_norm", "unclipped_grad_norm", "lr"]
    rows = [dict(zip(columns, x, strict=True)) for x in torch.rand(997, len(columns)).tolist()]
    for iteration in range(iterations):
        session.watcher.metrics.history.put(iteration, rows[iteration % len(rows)])
    watch = FollowedWatch(session, 1, 1)
    seconds = min(timeit.repeat(lambda: json.dumps(watch.bundle("")), number=1, repeat=9))
    size = len(json.dumps(watch.bundle("")))
    return [str(layers), f"{iterations:,}", f"{seconds * 1e3:.0f} ms", f"{size / 1e3:.0f} kB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*WORKLOADS, "memory", "live"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--job", action="store_true", help="as the one rank of a process group")
    options = parser.parse_args()
    if options.job:
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    torch.manual_seed(0)
    print(f"{describe(options.device)}. Medians of {options.rounds} rounds.\n")
    print_header(["model", "batch", "steps", "plain step", "watched"])
    for name in (x for x in options.parts if x not in ("memory", "live")):
        print_row(time_row(name, options.rounds, options.device))
    if "live" in options.parts:
        print()
        print_header(["layers", "iterations", "a push", "its message"])
        for layers, iterations in itertools.product((6, 50), (3000, 100_000)):
            print_row(push_row(layers, iterations))
    if "memory" in options.parts:
        first, *_, last = blocks_held()
        print(f"\nFrom {LONG_RUN // 4:,} to {LONG_RUN:,} iterations, Python's live blocks grew by")
        print(f"{last - first:,}, from {first:,}.")


if __name__ == "__main__":
    main()
